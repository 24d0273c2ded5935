"""`llmgw console`."""

import sys

from llmgw.cli.client import connect
from llmgw.cli.config import AdminOption, ConfigOption, TokenFileOption
from llmgw.util.errors import BadInput


def console(
    config: ConfigOption = None, admin: AdminOption = None, token_file: TokenFileOption = None
) -> None:
    """See and run the fleet, full screen."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("the console needs a terminal; use `ssh -t`, or `llmgw ctl` in a script")
    from llmgw.cli.console.app import Console
    from llmgw.cli.console.link import Link

    app = Console(Link(lambda: connect(config, admin, token_file)))
    app.run()
    sys.exit(app.return_code)
