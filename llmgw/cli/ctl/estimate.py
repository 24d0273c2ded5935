"""A model's memory estimate, in words."""

import shlex
from typing import Any

from llmgw.cli.output import one_line, sanitize, show
from llmgw.proto.models import Profile
from llmgw.util.readable import format_size


def _way(read: Profile) -> str:
    if not read.gpu_count:
        return f"{read.engine} on the CPU"
    gpus = " ".join(filter(None, [str(read.gpu_count), read.gpu_class, "GPU" + "s" * (read.gpu_count > 1)]))
    share = f"{format_size(read.gpu_memory)} of " if read.gpu_memory else ""
    share += "each of " if share and read.gpu_count > 1 else ""
    nodes = f" on each of {read.nodes} nodes" if read.nodes > 1 else ""
    return f"{read.engine} on {share}{gpus}{nodes}"


def show_estimate(estimate: dict[str, Any]) -> None:
    origin = "derived from the weights" if estimate["derived"] else "as given"
    show(f"  task {estimate['task']}, context {estimate['context']}; profiles {origin}:")
    for number, entry in enumerate(estimate["profiles"], 1):
        profile = Profile.model_validate(entry["profile"], extra="ignore")
        show(f"  {number}. {one_line(_way(profile))}: context {entry['context']}, {entry['slots']} slots")
        if entry["need"]:
            size = {part: format_size(value) for part, value in entry["need"].items()}
            each = " a GPU" if profile.gpu_count else ""
            show(
                f"     needs {size['total']}{each}: weights {size['weights']}, "
                f"KV cache {size['kv_cache']}, overhead {size['overhead']}"
            )
        if estimate["task"] == "generate":
            tool, reasoning = entry["tool_parser"] or "none", entry["reasoning_parser"] or "none"
            show(f"     tool parser {one_line(tool)}, reasoning parser {one_line(reasoning)}")
        show(f"     {sanitize(shlex.join(entry['command']))}")
    for note in estimate["notes"]:
        show(f"  note: {one_line(note)}")
