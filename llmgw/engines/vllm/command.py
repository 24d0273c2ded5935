"""vLLM's command line."""

import json
import math

from llmgw.engines import arguments
from llmgw.engines.arguments import Layout
from llmgw.engines.flags import Flags
from llmgw.engines.launch import NO_MEDIA_URLS, Launch, Setting, fraction, torch_env
from llmgw.engines.memory import GIB, is_split
from llmgw.engines.vllm import free_memory, kernels, parsers
from llmgw.proto.calls import ShardSpec
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.runner import ENGINE_SOCKET
from llmgw.proto.weights import Weights
from llmgw.util.errors import Refused

FLAGS = Flags("vllm", argparse=True)
LENGTHENS_CONTEXT: tuple[str, ...] = ("--hf-overrides",)
NEEDS_PORTS = False
OPENS_PORTS = True

_MOST_OF_A_GPU = 0.95
"""It refuses a fraction that is not free, and its own CUDA context is there before it looks."""
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""What `--max-lora-rank` takes."""
_MISTRALS = ("Mistral", "Ministral", "Mixtral", "Pixtral", "Voxtral")
_SLOTS = "--max-num-seqs"
_ONE_BALANCER = "the replica's first rank balances its data-parallel ranks; give only --data-parallel-size"
_OURS = {
    **dict.fromkeys(("--host", "--port", "--uds", "--grpc", "--grpc-port"), arguments.SOCKET),
    **dict.fromkeys(("--ssl-keyfile", "--ssl-certfile"), arguments.TLS),
    **dict.fromkeys(("--nnodes", "-n", "--node-rank", "-r", "--headless"), arguments.RANKS),
    **dict.fromkeys(("--master-addr", "--master-port", "--distributed-executor-backend"), arguments.RANKS),
    **dict.fromkeys(("--data-parallel-address", "-dpa", "--data-parallel-rpc-port", "-dpp"), arguments.RANKS),
    **dict.fromkeys(("--data-parallel-rank", "-dpn", "--data-parallel-start-rank", "-dpr"), _ONE_BALANCER),
    **dict.fromkeys(
        ("--data-parallel-hybrid-lb", "-dph", "--data-parallel-external-lb", "-dpe"), _ONE_BALANCER
    ),
    **dict.fromkeys(("--data-parallel-multi-port-external-lb", "-dpm"), _ONE_BALANCER),
    **dict.fromkeys(("--data-parallel-backend", "-dpb"), _ONE_BALANCER),
    "--device-ids": arguments.DEVICES,
    "--api-key": arguments.KEYS,
    "--config": arguments.CONFIG,
    "--root-path": arguments.PATHS,
    "--model": "use `source`",
    "--max-model-len": "use `context`",
    "--served-model-name": "use `name`",
    "--disable-log-stats": "llmgw reads the statistics to tell a busy engine from a hung one",
}
_OF_A_SHARE = dict.fromkeys(("--gpu-memory-utilization", "--kv-cache-memory-bytes"), arguments.SHARE)


def check(spec: ModelSpec, profile: Profile) -> None:
    arguments.refuse(profile, _OURS)
    arguments.refuse_variables(spec, {"VLLM_API_KEY": arguments.KEYS, "VLLM_HOST_IP": arguments.RANKS})
    if profile.gpu_memory:
        arguments.refuse(profile, _OF_A_SHARE)
    if spec.adapters:
        arguments.refuse(profile, {"--lora-modules": arguments.ADAPTERS})
    slots(profile)


def layout(profile: Profile) -> Layout:
    data = arguments.number_in(profile, "--data-parallel-size", "-dp") or 1
    tensor = arguments.number_in(profile, "--tensor-parallel-size", "-tp")
    pipeline = arguments.number_in(profile, "--pipeline-parallel-size", "-pp")
    # Its data-parallel ranks always divide the experts: by tensor, or with --enable-expert-parallel by expert.
    return Layout(*arguments.divide(profile, tensor, pipeline, data), data, shares_experts=True)


def slots(profile: Profile) -> int:
    """Its flag counts for each data-parallel rank."""
    data = layout(profile).data
    if given := arguments.number_in(profile, _SLOTS):
        return given * data
    return profile.slots or arguments.BATCHING_SLOTS * data


def model_args(spec: ModelSpec, weights: Weights, profile: Profile, capability: str | None) -> list[str]:
    line = []
    if not arguments.has(profile, _SLOTS):
        line += [_SLOTS, str(math.ceil(slots(profile) / layout(profile).data))]
    line += parsers.args(spec, weights, profile)
    if spec.trust_remote_code:
        line += ["--trust-remote-code"]
    if weights.task == "generate" and weights.own_task:
        # Left to itself, it would go by the checkpoint's pooling step.
        line += ["--runner", "generate"]
    if weights.mistral_format:
        line += ["--config-format", "mistral", "--load-format", "mistral", "--tokenizer-mode", "mistral"]
    elif weights.source.startswith("shared:") and any(name.startswith(_MISTRALS) for name in weights.classes):
        # It reads the folder itself, and would prefer Mistral's own files if they lie there too.
        line += ["--config-format", "hf", "--load-format", "hf"]
    if weights.adapters:
        largest = max(adapter.rank for adapter in weights.adapters.values())
        rank = next((each for each in _LORA_RANKS if each >= largest), None)
        if rank is None:
            raise Refused(f"an adapter has the rank {largest}, and vLLM takes at most {_LORA_RANKS[-1]}")
        at_once = min(len(weights.adapters), arguments.ADAPTERS_AT_ONCE)
        line += ["--enable-lora", "--max-lora-rank", str(rank), "--max-loras", str(at_once)]
        line += ["--max-cpu-loras", str(len(weights.adapters))]
    return line + kernels.offline_args(weights, profile, capability)


def _budget(profile: Profile, gpu_size: int) -> int:
    """vLLM counts from after it has its CUDA context and NCCL's buffers, and wants all of its budget free then.

    Given the whole share, each engine would overrun it by those, and the last on a full GPU would not start.
    """
    share, before = profile.gpu_memory or 0, free_memory.cuda_context(gpu_size)
    before += GIB if is_split(profile) else 0
    return max(share - before, share // 2)


def launch(shard: ShardSpec, setting: Setting) -> Launch:
    profile, meeting = shard.profile, shard.rendezvous
    sizes = layout(profile)
    # In one piece, or a name that begins with a dash would be read as a flag.
    line = [setting.program, "serve", setting.weights, f"--served-model-name={shard.model}"]
    line += ["--max-model-len", str(shard.context)]
    line += ["--tensor-parallel-size", str(sizes.tensor), "--pipeline-parallel-size", str(sizes.pipeline)]
    if shard.task != "generate":
        line += ["--runner", "pooling"]
    else:
        # Or no answer says how much of its prompt was cached.
        line += ["--enable-prompt-tokens-details"]
    if profile.gpu_memory:
        if not setting.gpu_size:
            raise Refused(f"nvidia-smi on {shard.node} gives no size for the GPU; remove `gpu_memory`")
        share = fraction(_budget(profile, setting.gpu_size), setting.gpu_size, _MOST_OF_A_GPU)
        line += ["--gpu-memory-utilization", share]
    if meeting:
        line += ["--nnodes", str(profile.nodes), "--node-rank", str(shard.rank)]
        line += ["--master-addr", meeting.host, "--master-port", str(meeting.port)]
    if meeting and sizes.data > 1:
        line += ["--data-parallel-rpc-port", str(meeting.port + 1)]
    if setting.lora_adapters:
        # As JSON, since the form NAME=PATH cannot hold a comma or an equals sign.
        modules = ({"name": name, "path": path} for name, path in setting.lora_adapters.items())
        line += ["--lora-modules", *map(json.dumps, modules)]
    line += NO_MEDIA_URLS
    line += ["--headless"] if shard.rank else ["--uds", ENGINE_SOCKET]
    own = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": meeting.own_address if meeting else "127.0.0.1"}
    # If this address answers, vLLM picks kernels that FlashInfer would then be forbidden to download.
    own["FLASHINFER_CUBINS_REPOSITORY"] = "offline:"
    if shard.context_checked:
        # Its own limit is lower for a model that YaRN lengthens, and for one of sentence-transformers.
        own["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    return Launch(
        line + profile.args,
        torch_env(shard, setting) | own,
        # The cache's use is the only one that moves while a long prompt is read.
        counters=("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc"),
        probe_idle=True,
    )
