"""SGLang's command line."""

from llmgw.engines import arguments
from llmgw.engines.arguments import Layout
from llmgw.engines.flags import Flags
from llmgw.engines.launch import NO_MEDIA_URLS, Launch, Setting, torch_env
from llmgw.engines.memory import GIB, is_large
from llmgw.engines.sglang import kernels, parsers
from llmgw.proto.address import Address
from llmgw.proto.calls import ShardSpec
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.runner import ENGINE_SOCKET
from llmgw.proto.weights import Task, Weights
from llmgw.util.errors import BadInput

FLAGS = Flags("sglang", argparse=True)
LENGTHENS_CONTEXT: tuple[str, ...] = ("--json-model-override-args",)
NEEDS_PORTS = True
OPENS_PORTS = True

ON_A_SOCKET = (
    "import runpy, uvicorn; init = uvicorn.Config.__init__; "
    f"uvicorn.Config.__init__ = lambda *a, **k: init(*a, **k | dict(uds={ENGINE_SOCKET!r})); "
    "runpy.run_module('sglang.launch_server', run_name='__main__')"
)
"""SGLang has no flag for a unix socket, but uvicorn, which serves its HTTP, can listen on one."""

FRACTION = "--mem-fraction-static"
_SLOTS = "--max-running-requests"
_DP_ATTENTION = "--enable-dp-attention"
_ATTENTION_SIZE = ("--attn-dp-size", "--attention-data-parallel-size")
_OURS = {
    **dict.fromkeys(("--host", "--port", "--enable-http2", "--encoder-only"), arguments.SOCKET),
    "--tokenizer-worker-num": "its workers would listen on a port, and llmgw gives the engine a private socket",
    **dict.fromkeys(("--grpc-port", "--grpc-mode", "--smg-grpc-mode"), arguments.SOCKET),
    **dict.fromkeys(("--ssl-keyfile", "--ssl-certfile"), arguments.TLS),
    **dict.fromkeys(("--api-key", "--admin-api-key"), arguments.KEYS),
    **dict.fromkeys(("--nnodes", "--node-rank", "--dist-init-addr", "--nccl-init-addr"), arguments.RANKS),
    **dict.fromkeys(("--nccl-port", "--use-ray"), arguments.RANKS),
    **dict.fromkeys(("--base-gpu-id", "--gpu-id-step"), arguments.DEVICES),
    "--config": arguments.CONFIG,
    "--fastapi-root-path": arguments.PATHS,
    "--model-path": "use `source`",
    "--context-length": "use `context`",
    "--served-model-name": "use `name`",
}


def check(spec: ModelSpec, profile: Profile) -> None:
    arguments.refuse(profile, _OURS)
    arguments.refuse_variables(spec, {"SGLANG_HOST_IP": arguments.RANKS})
    if spec.adapters and ":" in spec.name:
        raise BadInput(
            "SGLang reads a colon as the start of an adapter's name; make this name one of its `aliases`"
        )
    if profile.gpu_memory:
        arguments.refuse(profile, {FRACTION: arguments.SHARE})
    if spec.adapters:
        arguments.refuse(profile, {"--lora-paths": arguments.ADAPTERS})
    layout(profile)
    slots(profile)


def _has_dp_attention(profile: Profile) -> bool:
    return arguments.has(profile, _DP_ATTENTION, *_ATTENTION_SIZE)


def _sizes(profile: Profile) -> tuple[int, int, int]:
    """What SGLang calls the tensor-, pipeline- and data-parallel sizes."""
    tensor = arguments.number_in(profile, "--tp-size", "--tensor-parallel-size")
    pipeline = arguments.number_in(profile, "--pp-size", "--pipeline-parallel-size")
    data = arguments.number_in(profile, "--dp-size", "--data-parallel-size") or 1
    if within := arguments.number_in(profile, *_ATTENTION_SIZE):
        if data > 1:
            raise BadInput(
                f"give either --dp-size or {_ATTENTION_SIZE[0]} in `args`; for whole copies use `replicas`"
            )
        data = within
    if not _has_dp_attention(profile):
        if data > 1 and profile.nodes > 1:
            raise BadInput(
                f"on several nodes, --dp-size needs {_DP_ATTENTION}; for whole copies use `replicas`"
            )
        return *arguments.divide(profile, tensor, pipeline, data), data
    # Here the data-parallel ranks are a part of the tensor-parallel ones, which may span the nodes.
    tensor, pipeline = arguments.divide(profile, tensor, pipeline or (None if tensor else 1))
    if tensor % data:
        raise BadInput(f"the data-parallel size of attention must divide the tensor-parallel size, {tensor}")
    return tensor, pipeline, data


def layout(profile: Profile) -> Layout:
    tensor, pipeline, data = _sizes(profile)
    if _has_dp_attention(profile):
        return Layout(tensor // data, pipeline, data, shares_experts=True)
    return Layout(tensor, pipeline, data)


def slots(profile: Profile) -> int:
    return arguments.number_in(profile, _SLOTS) or profile.slots or arguments.BATCHING_SLOTS


def model_args(spec: ModelSpec, weights: Weights, profile: Profile, capability: str | None) -> list[str]:
    line = []
    if not arguments.has(profile, _SLOTS):
        line += [_SLOTS, str(slots(profile))]
    line += parsers.args(spec, weights, profile)
    if weights.task != "generate" and not (weights.shape and weights.shape.causal):
        # An encoder reads an input whole. SGLang would leave out a beginning that it has seen before, or cut
        # the input in two, and then crash or give a wrong answer.
        line += ["--disable-radix-cache", "--chunked-prefill-size=-1"]
    if spec.trust_remote_code:
        line += ["--trust-remote-code"]
    if weights.mistral_format:
        line += ["--load-format", "mistral"]
    if weights.adapters:
        # The base model takes a place too.
        line += ["--max-loras-per-batch", str(min(len(weights.adapters), arguments.ADAPTERS_AT_ONCE) + 1)]
    return line + kernels.offline_args(weights, profile, capability)


def working_memory(gpu_size: int | None, task: Task) -> int:
    """What a share leaves SGLang to work in: CUDA itself, its libraries, its graphs and a batch."""
    runtime, graphs = (2 * GIB, 3 * GIB) if is_large(gpu_size) else (GIB // 2, GIB)
    return runtime + (graphs if task == "generate" else GIB)


def _static(share: int, shard: ShardSpec, setting: Setting) -> int:
    """SGLang's fraction covers the weights and the KV cache. The rest of the share is for it to work in."""
    working = working_memory(setting.gpu_size, shard.task)
    return max(share - max(working, share // 10), share // 2)


def launch(shard: ShardSpec, setting: Setting) -> Launch:
    profile, meeting = shard.profile, shard.rendezvous
    tensor, pipeline, data = _sizes(profile)
    host, port = (meeting.host, meeting.port) if meeting else ("127.0.0.1", setting.port)
    assert port is not None
    # It reads what follows a colon as the name of a LoRA adapter.
    name = shard.model.replace(":", "_")
    line = [setting.program, "-c", ON_A_SOCKET, "--model-path", setting.weights]
    line += [f"--served-model-name={name}", "--context-length", str(shard.context)]
    line += ["--tp-size", str(tensor), "--pp-size", str(pipeline)]
    line += ["--nnodes", str(profile.nodes), "--node-rank", str(shard.rank)]
    # Whole copies each hold a rendezvous of their own, and find free ports for them unless they are given this one.
    if data == 1 or _has_dp_attention(profile):
        line += ["--dist-init-addr", str(Address(host, port))]
    if setting.lora_adapters:
        # Numbered, since it takes no colon, comma or equals sign in a name.
        paths = enumerate(setting.adapters_in_order)
        line += ["--enable-lora", "--lora-paths", *(f"adapter{number}={path}" for number, path in paths)]
    line += NO_MEDIA_URLS
    # Its warm-up would dial the port. Nothing listens on this one, and only root could.
    line += ["--port", "1", "--skip-server-warmup", "--enable-metrics"]
    if shard.task != "generate":
        line += ["--is-embedding"]
    else:
        # Or no answer says how much of its prompt was cached.
        line += ["--enable-cache-report"]
    own = {"SGLANG_HOST_IP": meeting.own_address if meeting else "127.0.0.1"}
    if shard.context_checked:
        # Its own limit is lower for a model that YaRN lengthens.
        own["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    return Launch(
        line + profile.args,
        torch_env(shard, setting) | own | kernels.offline_env(profile),
        counters=("sglang:realtime_tokens_total", "sglang:prompt_tokens_total"),
        probe_idle=True,
        by_index=True,
        share_of_free=(FRACTION, _static(profile.gpu_memory, shard, setting)) if profile.gpu_memory else None,
        alias=name if name != shard.model else None,
    )
