"""Installs conda-forge's Python into the folder given, for install.sh."""

import sys
from pathlib import Path

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache, default_root
from llmgw.cli.follow import transfers
from llmgw.util.errors import Refused

prefix = Path(sys.argv[1])
prefix.parent.mkdir(parents=True, exist_ok=True)
try:
    cache = Cache(default_root(None))
    with transfers("Python", plain=False) as tell:
        conda.install(cache, conda.fetch(cache, ["python 3.12.*"], conda.host_platform(), tell), prefix, tell)
except Refused as error:
    sys.exit(f"llmgw: {error}")
