"""llama.cpp's command line."""

from llmgw.engines import arguments
from llmgw.engines.arguments import Layout
from llmgw.engines.flags import Flags
from llmgw.engines.launch import Launch, Setting, base_env
from llmgw.engines.llamacpp import parsers
from llmgw.proto.calls import ShardSpec
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.runner import ENGINE_SOCKET
from llmgw.proto.weights import Weights
from llmgw.util.errors import BadInput, Refused

FLAGS = Flags("llamacpp", argparse=False)
LENGTHENS_CONTEXT: tuple[str, ...] = ("--rope-scale", "--rope-freq-scale")
NEEDS_PORTS = False
OPENS_PORTS = False

SLOTS = 4
"""Requests that one replica works on at a time. Others wait in its queue."""

PROMPT_CACHE_MIB = 256
"""For prompts that have left their slot. llama.cpp's own default, 8 GiB a replica, would overfill a node."""

ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
"""Left to itself, glibc keeps the memory of prompts that the cache has dropped, and outgrows the estimate."""

CHECKPOINTS = 4
"""Copies that each slot keeps of a sliding window or a recurrent state. The default, 32, can outweigh a model."""

_OURS = {
    **dict.fromkeys(("--host", "--port"), arguments.SOCKET),
    **dict.fromkeys(("--api-key", "--api-key-file"), arguments.KEYS),
    **dict.fromkeys(("--ssl-key-file", "--ssl-cert-file"), arguments.TLS),
    "--api-prefix": arguments.PATHS,
    **dict.fromkeys(("-m", "--model", "-mu", "--model-url", "-hf", "-hfr", "--hf-repo"), "use `source`"),
    **dict.fromkeys(("-c", "--ctx-size"), "use `context`"),
    **dict.fromkeys(("-a", "--alias"), "use `name`"),
}
_OUR_VARIABLES = {
    **dict.fromkeys(("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"), arguments.KEYS),
    **dict.fromkeys(("LLAMA_ARG_SSL_KEY_FILE", "LLAMA_ARG_SSL_CERT_FILE"), arguments.TLS),
    **dict.fromkeys(("LLAMA_ARG_HF_REPO", "LLAMA_ARG_MODEL_URL"), "use `source`"),
    "LLAMA_ARG_API_PREFIX": arguments.PATHS,
}
_PARALLEL = ("-np", "--parallel")


def check(spec: ModelSpec, profile: Profile) -> None:
    if profile.nodes > 1:
        raise BadInput("llama.cpp runs on one node; remove `nodes`")
    arguments.refuse_variables(spec, _OUR_VARIABLES)
    arguments.refuse(profile, _OURS)
    if spec.adapters:
        arguments.refuse(profile, dict.fromkeys(("--lora", "--lora-scaled"), arguments.ADAPTERS))
    slots(profile)


def layout(profile: Profile) -> Layout:
    """Each GPU gets whole layers."""
    return Layout(pipeline=max(profile.gpu_count, 1))


def slots(profile: Profile) -> int:
    """Each slot reserves a whole context, so only `--parallel` gives it more than the default."""
    given = arguments.value_in(profile, *_PARALLEL)
    if given is None:
        return min(profile.slots or SLOTS, SLOTS)
    if not (given.isascii() and given.isdigit() and 0 < int(given) <= 256):
        raise BadInput("--parallel needs a number from 1 to 256 as the next item of `args`")
    return int(given)


def _slots_args(profile: Profile) -> list[str]:
    return [] if arguments.has(profile, *_PARALLEL) else ["--parallel", str(slots(profile))]


def model_args(spec: ModelSpec, weights: Weights, profile: Profile, capability: str | None) -> list[str]:
    line = _slots_args(profile) + parsers.args(spec, weights, profile)
    if weights.task == "embed" and weights.pooling and not arguments.has(profile, "--pooling"):
        line += ["--pooling", weights.pooling]
    return line


def _unapplied(paths: list[str]) -> str:
    """At a scale of 0, so that each applies only to the requests that ask for it."""
    for path in paths:
        if any(mark in path for mark in ',:"'):
            raise Refused(
                f"llama.cpp cannot load {path}, whose path holds a comma, a colon or a quote; move it"
            )
    return ",".join(f"{path}:0" for path in paths)


def _command(shard: ShardSpec, setting: Setting) -> list[str]:
    count, cache_mib = slots(shard.profile), PROMPT_CACHE_MIB
    line = [setting.program, "--model", setting.weights, "--host", ENGINE_SOCKET]
    line += ["--no-webui", "--no-slots", "--offline"]
    if setting.projector:
        line += ["--mmproj", setting.projector]
    if setting.pooling and not arguments.has(shard.profile, "--pooling"):
        line += ["--pooling", setting.pooling]
    if setting.lora_adapters:
        line += ["--lora-scaled", _unapplied(setting.adapters_in_order)]
        # It would reuse a prompt that another adapter computed: from its cache always, and from a slot unless the
        # request names its adapters. Gateways turn the slots' reuse on again for those that do.
        line += ["--no-cache-prompt"]
        cache_mib = 0
    # It reads commas in an alias as a list. The name only labels answers, so any spelling will do.
    line += ["--alias", shard.model.replace(",", "_")]
    # The context is divided among the slots. Without --parallel they share one pool, and a request that
    # overflows it kills every stream.
    line += [*_slots_args(shard.profile), "--ctx-size", str(shard.context * count)]
    line += ["--cache-ram", str(cache_mib), "--metrics"]
    line += ["--ctx-checkpoints", str(CHECKPOINTS)]
    line += ["--n-gpu-layers", "999" if shard.gpus else "0"]
    if shard.task != "generate":
        # An input is embedded in one batch, and a longer one gets a 500.
        line += ["--embeddings" if shard.task == "embed" else "--rerank"]
        line += ["--batch-size", str(shard.context), "--ubatch-size", str(shard.context)]
    return line + shard.profile.args


def launch(shard: ShardSpec, setting: Setting) -> Launch:
    return Launch(
        _command(shard, setting),
        # The CUDA builds have Vulkan too, which knows nothing of CUDA_VISIBLE_DEVICES and would see every GPU.
        base_env(setting) | ALLOCATOR | {"GGML_VK_VISIBLE_DEVICES": ""},
        counters=("llamacpp:n_decode_total",),
        cpu_is_work=not shard.gpus,
    )
