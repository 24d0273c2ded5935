"""`python -m llmgw.runner DIR`."""

import sys
from pathlib import Path

from llmgw.runner.main import run
from llmgw.util.errors import BadInput, LlmgwError
from llmgw.util.logs import log_to_stderr


def main() -> None:
    log_to_stderr()
    try:
        if len(sys.argv) != 2:
            raise BadInput("usage: python -m llmgw.runner DIR")
        run(Path(sys.argv[1]))
    except LlmgwError as error:
        print(f"llmgw runner: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
