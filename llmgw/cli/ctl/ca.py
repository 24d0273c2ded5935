"""The certificate of the cluster's authority."""

from llmgw.cli.client import connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, TokenFileOption
from llmgw.cli.output import show, show_json


def ca(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Print the certificate of the cluster's authority, which clients need where `tls` is `cluster`."""
    authority = connect(config, admin, token_file).get("/ca")
    if as_json:
        show_json(authority)
        return
    for line in authority["certificate"].splitlines():
        show(line)
