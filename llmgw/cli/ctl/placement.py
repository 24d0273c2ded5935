"""Questions for the planner."""

from llmgw.cli.client import segment
from llmgw.cli.ctl.models import ModelArgument
from llmgw.cli.output import show_json
from llmgw.cli.placement_text import show_explanation, show_headroom
from llmgw.cli.session import Session, command


@command()
def explain_placement(
    session: Session,
    model: ModelArgument,
) -> None:
    """Say why a model's replicas are where they are, or have no place."""
    found = session.client.get(f"/placement/{segment(model)}")
    session.show(found, show_explanation)


@command()
def headroom(session: Session) -> None:
    """Say how many more replicas of each model fit, and which rack or PDU each depends on."""
    session.show(session.client.get("/headroom"), show_headroom)


@command()
def export(session: Session) -> None:
    """Print the cluster as a fleet file, for `llmgw plan`."""
    from llmgw.config.yamlfile import dump

    fleet = session.client.get("/export")
    if session.as_json:
        show_json(fleet)
    else:
        print(dump(fleet), end="")
