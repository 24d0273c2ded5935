"""Reads the operator's `args`, and refuses those that would take over what llmgw sets."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from llmgw.engines import flags
from llmgw.proto.models import ModelSpec, Profile
from llmgw.util.errors import BadInput

SOCKET = "llmgw gives the engine a private socket"
KEYS = "keys belong to the gateway; see `llmgw ctl keys`"
TLS = "the runner speaks TLS for the engine"
PATHS = "the gateway expects the usual paths"
RANKS = "llmgw sets the ranks and their rendezvous; use `nodes`"
DEVICES = "llmgw chooses the GPUs; use `gpus`"
SHARE = "`gpu_memory` sets the engine's share of the GPU; remove one of the two"
ADAPTERS = "list every adapter under `adapters`"
CONFIG = "a file could override what llmgw sets; list its settings in `args`"
_VARIABLES = {
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GGML_VK_VISIBLE_DEVICES"), DEVICES),
    "HOME": "llmgw gives the engine a home, where it keeps compiled kernels",
    "SPT_NOENV": "llmgw needs it to find the engine's workers",
}
_WITHOUT_ARGPARSE = ("llamacpp",)
"""These take neither `--abbrev` nor `-n4`."""

BATCHING_SLOTS = 256
"""For vLLM and SGLang. Past it, requests wait where keys take turns, and not in the engine."""
ADAPTERS_AT_ONCE = 8
"""LoRA adapters that vLLM and SGLang keep on the GPU. Others wait in the host's memory."""


class Layout(NamedTuple):
    """How a replica divides its GPUs. The product of the three sizes is their number."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    """Copies of the attention layers, each with requests and a KV cache of its own."""
    shares_experts: bool = False
    """Whether those copies divide the experts' weights among them."""


def _plain(flag: str) -> str:
    """With hyphens, and without the key of `--flag.key`."""
    return flag.partition(".")[0].replace("_", "-")


def _uses(profile: Profile, names: Collection[str]) -> list[tuple[str, str]]:
    """Each use of one of `names` and its value, in any spelling that the engine takes."""
    uses = []
    for written, values in flags.parse(profile.args):
        flag, value = _plain(written), values[0] if values else ""
        if flag in names:
            uses.append((flag, value))
        elif profile.engine in _WITHOUT_ARGPARSE:
            continue
        elif flag[:2] in names and flag[2:].isdigit():
            uses.append((flag[:2], flag[2:]))
        elif flag.startswith("--") and (abbreviated := [name for name in names if name.startswith(flag)]):
            uses.append((min(abbreviated, key=len), value))
    return uses


def values_of(args: Sequence[str]) -> dict[str, str]:
    """The last value of each flag. An item may still be a whole line of text."""
    words = [word for item in args for word in flags.split(item)]
    return {_plain(flag): values[0] if values else "" for flag, values in flags.parse(words)}


def arguments_of(spec: ModelSpec) -> list[str]:
    return [*spec.args, *(argument for profile in spec.profiles for argument in profile.args)]


def flags_of(spec: ModelSpec) -> dict[str, str]:
    """The flags of the model and of all its profiles."""
    return values_of(arguments_of(spec))


def has(profile: Profile, *names: str) -> bool:
    return bool(_uses(profile, names))


def value_in(profile: Profile, *names: str) -> str | None:
    """The last one given, which is the one that counts."""
    values = [value for _, value in _uses(profile, names)]
    return values[-1] if values else None


def number_in(profile: Profile, *names: str) -> int | None:
    number = None
    for name, value in _uses(profile, names):
        if not (value.isascii() and value.isdigit() and len(value) < 6 and int(value)):
            raise BadInput(f"{name} needs a number above 0 as the next item of `args`")
        number = int(value)
    return number


def decimal_in(profile: Profile, *names: str) -> float | None:
    """A flag's value, if it is a plain number. The engine has the last word on any other."""
    value = value_in(profile, *names) or ""
    return float(value) if re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", value) else None


def refuse(profile: Profile, ours: Mapping[str, str]) -> None:
    """`ours` has the reason for each flag."""
    for name, _ in _uses(profile, ours):
        raise BadInput(f"`args` cannot hold {name}: {ours[name]}")


def divide(profile: Profile, tensor: int | None, pipeline: int | None, data: int = 1) -> tuple[int, int]:
    """The tensor- and pipeline-parallel sizes. Left open, a node is one stage of a pipeline."""
    if not profile.gpu_count:
        raise BadInput(f"{profile.engine} needs a GPU; set `gpus` to 1 or more, or use `engine: llamacpp`")
    total = profile.gpu_count * profile.nodes
    each = total // data
    tensor = tensor or (each // pipeline if pipeline else min(each, profile.gpu_count)) or 1
    pipeline = pipeline or each // tensor or 1
    if tensor * pipeline * data != total:
        raise BadInput(
            f"the tensor-, pipeline- and data-parallel sizes in `args` take {tensor * pipeline * data} GPUs, "
            f"and must take {total}, which is `gpus` times `nodes`; correct them, or leave them out"
        )
    return tensor, pipeline


def refuse_variables(spec: ModelSpec, ours: Mapping[str, str]) -> None:
    """`ours` has the reason for each variable of this engine's, beside those that no engine may be given."""
    reasons = {**_VARIABLES, **ours}
    for name in spec.env:
        if name in reasons:
            raise BadInput(f"`env` cannot hold {name}: {reasons[name]}")
        if name.startswith("LLMGW_"):
            raise BadInput(f"`env` cannot hold {name}: names that begin with LLMGW_ are llmgw's own")


def lengthens_context(profile: Profile, names: Collection[str]) -> bool:
    """Whether one of these flags is given, and says something of the model's positions."""
    says_so = re.search(r"rope|position|seq_len|max_len|model_len", " ".join(profile.args))
    return has(profile, *names) and bool(says_so)
