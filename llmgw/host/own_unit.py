"""Whether this agent is the machine's own. Only then does it run scripts as root, or reboot the machine.

An agent that someone has started by hand, or that a test has, must never do either.
"""

import os

from llmgw.host import systemd
from llmgw.host.programs import attempt, run
from llmgw.proto.onboarding import AGENT_UNIT
from llmgw.util.errors import Refused


def is_own_unit() -> bool:
    if os.geteuid() != 0 or not systemd.booted():
        return False
    main = attempt("systemctl", "show", "--property=MainPID", "--value", AGENT_UNIT).stdout.strip()
    return main == str(os.getpid())


def require() -> None:
    if not is_own_unit():
        raise Refused(
            f"this agent does not run as root in {AGENT_UNIT}, so it runs no script and never reboots"
        )


def reboot() -> None:
    require()
    # It fails while a shutdown is under way, so asking twice must not depend on it.
    if attempt("systemctl", "is-system-running").stdout.strip() != "stopping":
        run("systemctl", "reboot")
