"""The daemons' own log."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("llmgw").setLevel(logging.INFO)
