"""The prolog that turns Slurm's jobs away unless the ledger admits them, and what it leaves for the agent."""

import shlex
from pathlib import Path

from llmgw.agent.ledger import LEDGER_FILE
from llmgw.agent.slurm import public_files
from llmgw.host.upgrade.releases import HOOKS
from llmgw.util.files import explain, private_dir, write_atomic

PROLOG = HOOKS / "slurm-prolog"
EPILOG = HOOKS / "slurm-epilog"

# Only the shell's own commands: Slurm gives these scripts no PATH, and every job waits for them.
# The ledger is replaced whole, so reading it needs no lock. `LedgerState` keeps these fields first.
_PROLOG = """\
#!/bin/sh
# llmgw rewrites this file. A job may start only while llmgw's ledger admits jobs.
book=
read -r book <{ledger}
case $book in
'{{"slurm":{{"admits":true,'*'}}}}') exit 0 ;;
esac
echo "llmgw has this node, so job $SLURM_JOB_ID is turned away" >&2
: >{turned_away}/"$SLURM_JOB_ID"
exit 1
"""

_EPILOG = """\
#!/bin/sh
# llmgw rewrites this file. It tells the agent that a job has ended, and never fails: that would drain the node.
echo "$SLURM_JOB_ID" >{last_ended}
exit 0
"""


def turned_away(data_dir: Path) -> Path:
    """A folder with a file for each such job, named by its id."""
    return data_dir / "slurm" / "turned-away"


def last_ended(data_dir: Path) -> Path:
    return data_dir / "slurm" / "last-ended"


def jobs_turned_away(data_dir: Path) -> dict[int, Path]:
    return {int(mark.name): mark for mark in turned_away(data_dir).glob("*") if mark.name.isdecimal()}


def last_end(data_dir: Path) -> int | None:
    """Changes whenever a job ends."""
    try:
        return last_ended(data_dir).stat().st_mtime_ns
    except FileNotFoundError:
        return None


def off_mark(data_dir: Path) -> Path:
    return data_dir / "slurm" / "slurmd-off"


def slurmd_is_off(data_dir: Path) -> bool:
    """A take-back switched slurmd off. Started by anything else, a returning controller could use it."""
    return off_mark(data_dir).exists()


def scripts(data_dir: Path) -> dict[Path, str]:
    data_dir = data_dir.absolute()
    places = {
        "ledger": data_dir / LEDGER_FILE,
        "turned_away": turned_away(data_dir),
        "last_ended": last_ended(data_dir),
    }
    quoted = {name: shlex.quote(str(path)) for name, path in places.items()}
    return {PROLOG: _PROLOG.format(**quoted), EPILOG: _EPILOG.format(**quoted)}


def install(data_dir: Path) -> None:
    try:
        private_dir(private_dir(data_dir / "slurm") / turned_away(data_dir).name)
        for path, text in scripts(data_dir).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not public_files.holds(path, text):
                write_atomic(path, text, 0o755)
    except OSError as error:
        raise explain(error) from None
