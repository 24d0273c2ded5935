"""What crosses between releases: from server to agent and back, and through a node's files.

`python -m tests.compat.wire` records a sample of each, with every field set, as formats/VERSION.json.
Run it for each release, and never edit an earlier release's file.
"""

import json
import re
from pathlib import Path
from typing import get_type_hints

from llmgw import __version__
from llmgw.activities.node.dispatch import argument_type, by_name
from llmgw.activities.node.engines import Engines
from llmgw.activities.node.gpus import Gpus
from llmgw.activities.node.shards import Shards
from llmgw.activities.node.slurm import Slurm
from llmgw.activities.node.staging import Staging
from llmgw.activities.node.turns import Turns
from llmgw.activities.node.upgrades import Upgrades
from llmgw.agent.installs import Install
from llmgw.agent.ledger import LedgerState
from llmgw.host.upgrade.trial import Record
from llmgw.proto import agent_api
from llmgw.proto.files import Transfer
from llmgw.proto.reports import NodeReport
from llmgw.proto.runner import LogChunk, RunnerSpec, RunnerStatus
from llmgw.proto.slurm_node import DesiredSetup
from llmgw.proto.turns import Permit, PermitRequest, ScriptOutput

FOLDER = Path(__file__).with_name("formats")
ACTIVITIES = by_name(
    *(object.__new__(each) for each in (Engines, Gpus, Shards, Slurm, Staging, Turns, Upgrades))
)
FORMATS = {
    "report": NodeReport,
    "orders": agent_api.DesiredState,
    "slurm orders": DesiredSetup,
    "fetch": agent_api.FetchRequest,
    "certificates": agent_api.Certificates,
    "heartbeat": Transfer,
    "log": LogChunk,
    "failed log": agent_api.FailedLog,
    "permit request": PermitRequest,
    "permit": Permit,
    "script output": ScriptOutput,
    "ledger.json": LedgerState,
    "spec.json": RunnerSpec,
    "status.json": RunnerStatus,
    "current.json": Install,
    "upgrade.json": Record,
    **{f"argument of {name}": argument_type(method) for name, method in ACTIVITIES.items()},
    **{
        f"result of {name}": gives
        for name, method in ACTIVITIES.items()
        if (gives := get_type_hints(method)["return"]) is not type(None)
    },
}
_TEXTS = ("text", "12.9", "5" * 64)


def _sample(schema, definitions, name="", within=()):
    def inner(part, name=name):
        return _sample(part, definitions, name, within)

    if "$ref" in schema:
        model = schema["$ref"].rpartition("/")[2]
        return _sample(definitions[model], definitions, name, (*within, model))
    if "anyOf" in schema or "enum" in schema:
        return inner(schema["anyOf"][0]) if "anyOf" in schema else schema["enum"][-1]
    match schema.get("type"):
        case "object" if "properties" in schema:
            return {key: inner(part, key) for key, part in schema["properties"].items()}
        case "object":
            values = [*schema.get("patternProperties", {}).values(), schema.get("additionalProperties")][0]
            key = inner({"type": "string"} | schema.get("propertyNames", {}))
            return {
                "llamacpp" if name == "engines" else key: inner(values if isinstance(values, dict) else {})
            }
        case "array" if schema.get("items", {}).get("$ref", "").rpartition("/")[2] in within:
            return []  # A model that holds its own kind.
        case "array":
            return [inner(part) for part in schema.get("prefixItems") or [schema["items"]]]
        case "integer" | "number":
            return max(schema.get("minimum", 0), 2)
        case "boolean":
            return True
    if name in ("gpu_memory", "memory", "power"):
        return "2W" if name == "power" else "2GiB"
    return next(text for text in _TEXTS if re.search(schema.get("pattern", ""), text))


def samples():
    found = {}
    for name, model in FORMATS.items():
        schema = model.model_json_schema()
        sample = json.dumps(_sample(schema, schema.get("$defs", {})))
        found[name] = model.model_validate_json(sample).model_dump(mode="json")
    return found


def recorded():
    return {file.stem: json.loads(file.read_text()) for file in sorted(FOLDER.glob("*.json"))}


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(sample)}" for name, sample in samples().items())
    (FOLDER / f"{__version__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
