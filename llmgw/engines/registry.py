"""The engines by name. To add one, make its folder and name it in `proto.names.BUILDS`."""

from importlib import import_module

from llmgw.engines.protocol import Engine
from llmgw.proto import names

ENGINES: dict[str, Engine] = {name: import_module(f"llmgw.engines.{name}").ENGINE for name in names.ENGINES}
DIALECTS = {name: engine.dialect for name, engine in ENGINES.items()}
