"""Runs the Vercel AI SDK."""

import json
from pathlib import Path

from tests.support import node_js

HERE = Path(__file__).parent


def run(scenario, **settings):
    """Runs a scenario of app.js, and returns its report."""
    command = ["node", "--input-type=module", "-", scenario, json.dumps(settings)]
    return json.loads(node_js.run(command, node_js.packages(HERE), (HERE / "app.js").read_text()))
