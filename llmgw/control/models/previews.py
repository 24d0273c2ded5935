"""What the dry run of an `apply` says of each model: what changes, and how it would run."""

import json
import shlex
from collections.abc import Iterator

from sqlalchemy import Connection

from llmgw.control.models import secrets
from llmgw.proto.estimate import Estimate
from llmgw.proto.models import ModelSpec, Profile
from llmgw.store import models
from llmgw.util.readable import count, format_size


def edits(db: Connection, specs: list[ModelSpec]) -> list[str]:
    """Against what is stored now, so that a file or a form from long ago undoes nothing unseen."""
    found, stored = [], models.specs(db)
    for spec in specs:
        if (earlier := stored.get(spec.name)) is None:
            continue
        was, new = (each.model_dump(mode="json", exclude_defaults=True) for each in (earlier, spec))
        shown = [
            secrets.withheld(each).model_dump(mode="json", exclude_defaults=True) for each in (earlier, spec)
        ]
        for key in (key for key in was | new if was.get(key) != new.get(key)):
            old, then = (
                json.dumps(each[key], ensure_ascii=False) if key in each else "the default" for each in shown
            )
            values = "" if key in ("api_key", "env") or old == then else f" from {old} to {then}"
            found.append(f"{spec.name}: {key} changes{values}.")
    return found


def _way(profile: Profile) -> str:
    if not profile.gpu_count:
        return f"{profile.engine} on the CPU"
    gpus = count(profile.gpu_count, f"{profile.gpu_class or ''} GPU".strip())
    if profile.gpu_memory:
        gpus = f"{format_size(profile.gpu_memory)} of {'each of ' if profile.gpu_count > 1 else ''}{gpus}"
    nodes = f" on each of {profile.nodes} nodes" if profile.nodes > 1 else ""
    return f"{profile.engine} on {gpus}{nodes}"


def estimate_lines(model: str, estimate: Estimate) -> Iterator[str]:
    origin = "derived from the weights" if estimate.derived else "as given"
    yield f"{model}: task {estimate.task}, context {estimate.context}; profiles {origin}:"
    for number, entry in enumerate(estimate.profiles, 1):
        yield f"  {number}. {_way(entry.profile)}: context {entry.context}, {entry.slots} slots"
        if need := entry.need:
            each = " a GPU" if entry.profile.gpu_count else ""
            yield (
                f"     needs {format_size(need.total)}{each}: weights {format_size(need.weights)}, "
                f"KV cache {format_size(need.kv_cache)}, overhead {format_size(need.overhead)}"
            )
        if estimate.task == "generate":
            tool, reasoning = entry.tool_parser or "none", entry.reasoning_parser or "none"
            yield f"     tool parser {tool}, reasoning parser {reasoning}"
        yield f"     {shlex.join(entry.command)}"
    for note in estimate.notes:
        yield f"  note: {note}"
