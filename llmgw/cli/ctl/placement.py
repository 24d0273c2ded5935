"""Questions for the planner."""

from llmgw.cli.client import connect, segment
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, TokenFileOption
from llmgw.cli.ctl.models import ModelArgument
from llmgw.cli.output import show_json
from llmgw.cli.placement_text import show_explanation, show_headroom


def explain_placement(
    model: ModelArgument,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Say why a model's replicas are where they are, or have no place."""
    found = connect(config, admin, token_file).get(f"/placement/{segment(model)}")
    (show_json if as_json else show_explanation)(found)


def headroom(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Say how many more replicas of each model fit, and which rack or PDU each depends on."""
    (show_json if as_json else show_headroom)(connect(config, admin, token_file).get("/headroom"))


def export(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Print the cluster as a fleet file, for `llmgw plan`."""
    from llmgw.config.yamlfile import dump

    fleet = connect(config, admin, token_file).get("/export")
    if as_json:
        show_json(fleet)
    else:
        print(dump(fleet), end="")
