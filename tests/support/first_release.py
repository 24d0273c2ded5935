"""Release 0.1.0 itself, from the repository's history."""

import subprocess

from tests.support.places import CHECKOUT

COMMIT = "35c8893"


def check_out(folder):
    """Gives the environment in which `python -m llmgw` is that release."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", COMMIT], cwd=CHECKOUT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}
