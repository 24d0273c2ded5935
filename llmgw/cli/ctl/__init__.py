"""`llmgw ctl`: one file per subject, each a client of the admin API."""

from llmgw.cli.ctl import (
    accounts,
    budgets,
    ca,
    cache,
    dashboard,
    desired,
    engines,
    events,
    facility,
    groups,
    keys,
    labels,
    logs,
    models,
    nodes,
    operations,
    placement,
    replicas,
    requests,
    slurm,
    status,
    tokens,
    usage,
)
from llmgw.cli.ctl.declared import group_app

app = group_app(help="See and change a running cluster.")
app.command()(status.status)
app.command()(nodes.nodes)
app.command()(labels.label)
app.command()(engines.engine_build)
app.add_typer(facility.app, name="facility")
app.command()(models.models)
app.command()(replicas.replicas)
app.command()(desired.get)
app.command()(desired.apply)
app.command()(placement.explain_placement)
app.command()(placement.headroom)
app.command()(placement.export)
app.command()(logs.logs)
app.command()(operations.operations)
app.command()(events.events)
app.command()(usage.usage)
app.command()(requests.requests)
app.command()(budgets.budgets)
app.command()(dashboard.dashboard)
app.command()(ca.ca)
app.add_typer(cache.app, name="cache")
app.add_typer(group_app("notify", help="Try the notifications."), name="notify")
app.add_typer(slurm.app, name="slurm")
app.add_typer(keys.app, name="keys")
app.add_typer(accounts.app, name="accounts")
app.add_typer(groups.app, name="groups")
app.add_typer(tokens.app, name="tokens")
app.command()(accounts.whoami)
