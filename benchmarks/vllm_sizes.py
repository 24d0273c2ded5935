"""Asks the real vLLM what a model takes of one GPU, on a machine that has none.

    PYTHON_WITH_VLLM benchmarks/vllm_sizes.py FOLDER TENSOR_PARALLEL_SIZE CONTEXT GPU_GIB

FOLDER needs only the model's config.json. vLLM builds the first rank's language model on torch's `meta` device,
which allocates nothing, for a GPU of compute capability 9.0. Its own code then lays out the KV cache. What
kernels, graphs and a batch take is not among the figures. It needs `cc` and `nm`, to stand in for the driver.
"""

import ctypes
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

SLOTS = 256
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",  # With this, vLLM keeps Triton though no driver is active.
    "DO_NOT_TRACK": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "offline:",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "HF_HUB_OFFLINE": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
}


def load_empty_driver():
    """vLLM's libraries link to libcuda, so they get one in which every call says that there is no device."""
    libraries = Path(importlib.util.find_spec("vllm").origin).parent.rglob("*.so")
    symbols = subprocess.check_output(["nm", "-D", "-u", *libraries], text=True)
    source = "".join(
        f"int {name}() {{ return 100; }}\n" for name in set(re.findall(r"\bcu[A-Z]\w+", symbols))
    )
    with tempfile.TemporaryDirectory() as folder:
        compiler = ["cc", "-shared", "-xc", "-", "-o", f"{folder}/driver.so", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(compiler, input=source, text=True, check=True)
        ctypes.CDLL(f"{folder}/driver.so", mode=ctypes.RTLD_GLOBAL)


def pretend_gpus(count, size):
    import torch

    load_empty_driver()
    card = SimpleNamespace(
        total_memory=size, multi_processor_count=132, major=9, minor=0, shared_memory_per_block_optin=232448
    )
    torch.cuda.is_available = lambda: False
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = type("Unused", (), {"__init__": lambda *_, **__: None})

    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.CudaPlatform"
    platforms._current_platform = None
    type(platforms.current_platform).device_count = classmethod(lambda _: count)

    from vllm.distributed import parallel_state
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
    for name in ("_WORLD", "_TP", "_ETP", "_EP"):
        setattr(parallel_state, name, first_rank_of(count))
    for name in ("_DCP", "_PP", "_DP", "_PCP"):
        setattr(parallel_state, name, first_rank_of(1))


def first_rank_of(count):
    group = MagicMock(world_size=count, rank=0, rank_in_group=0, local_rank=0, ranks=list(range(count)))
    group.is_first_rank = group.is_last_rank = True
    group.device, group.device_communicator = "meta", None
    group.device_group.size.return_value, group.device_group.rank.return_value = count, 0
    return group


def build(config):
    import torch
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    def moved(value):
        return "meta" if isinstance(value, str | torch.device) and "cuda" in str(value) else value

    class CudaIsMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = {name: moved(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
            if isinstance(kwargs.get("device"), int):
                kwargs["device"] = "meta"
            return function(*map(moved, args), **kwargs)

    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), CudaIsMeta():
        return initialize_model(config)


def least_cache(config):
    """The bytes below which vLLM does not start: one whole request, and a block for each slot of a hybrid."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import utils
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec
    from vllm.v1.worker.worker_base import get_current_attn_backends

    current_platform.update_block_size_for_backend(config)
    layers = get_kv_cache_spec(config)
    layouts = [each.name for each in utils.get_supported_kv_cache_layouts(get_current_attn_backends(config))]
    utils.resolve_kv_cache_layout(config, [layouts], list(layers.values()))
    groups = kv_cache_utils.get_kv_cache_groups(config, layers)
    block = kv_cache_utils._pool_bytes_per_block(config, groups)
    request = kv_cache_utils._max_memory_usage_bytes_from_groups(config, groups) + block
    return max(request, SLOTS * block if config.model_config.is_hybrid else 0)


def main(folder, tensor, context, gib):
    os.environ.update(SETTINGS)
    pretend_gpus(int(tensor), int(gib) * 2**30)

    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        language_model_only=True,
        tensor_parallel_size=int(tensor),
        max_model_len=int(context),
        max_num_seqs=SLOTS,
        distributed_executor_backend="mp",
    ).create_engine_config(UsageContext.OPENAI_API_SERVER)
    config.compilation_config.mode = 0
    with set_current_vllm_config(config):
        model = build(config)
        sizes = {
            "parameters": sum(tensor.nbytes for tensor in model.parameters()),
            "buffers": sum(tensor.nbytes for tensor in model.buffers()),
            "cache": least_cache(config),
        }
    print(json.dumps(sizes))


if __name__ == "__main__":
    main(*sys.argv[1:])
