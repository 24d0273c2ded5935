"""Derived profiles against vLLM's recipes, and against what vLLM itself computes. See docs/benchmarks.md.

A checkpoint's size is that of the parameters which vLLM builds for one GPU. vLLM could not build MiniMax M3 and
Step 3.7, so their sizes are the recipes' counts of parameters times the bytes of each. Where a recipe names several
numbers of GPUs, the lowest counts.
"""

from typing import NamedTuple

import pytest

from llmgw.engines.node_kinds import Hardware, NodeKind
from llmgw.engines.profiles import check_fit, options_of
from tests.engines.catalogue import MODELS
from tests.engines.shapes import B200, GIB, H100, H200, checkpoint, spec_with

A100 = NodeKind("a100", 40 * GIB, 8)
B300 = NodeKind("b300", 275040 * 2**20, 8)


class Asked(NamedTuple):
    """What benchmarks/vllm_sizes.py answered with vLLM 0.32.0, in GiB for each GPU."""

    tensor: int
    context: int
    weights: float
    cache: float


class Row(NamedTuple):
    model: str
    gigabytes: float
    kind: NodeKind
    recipe: int
    """The fewest GPUs of this kind that the recipe names."""
    vllm: Asked | None


ROWS = [
    Row("Llama-3.1-8B", 16.1, H100, 1, Asked(1, 131072, 14.99, 16.00)),
    Row("Llama-3.3-70B-FP8", 72.7, H100, 1, Asked(2, 131072, 33.87, 10.00)),
    Row("Llama-3.3-70B-FP8", 72.7, H200, 1, Asked(1, 131072, 67.70, 20.00)),
    Row("Llama-4-Scout", 215.5, H100, 4, Asked(4, 860160, 52.69, 10.69)),
    Row("gemma-4-26B-A4B", 50.5, H100, 1, Asked(1, 262144, 47.40, 8.32)),
    Row("gemma-4-31B", 61.6, H100, 1, Asked(2, 262144, 29.07, 16.65)),
    Row("gemma-4-31B-NVFP4", 31.7, B200, 1, Asked(1, 262144, 29.90, 22.92)),
    Row("gpt-oss-20b", 13.8, H100, 1, Asked(1, 131072, 12.85, 3.38)),
    Row("gpt-oss-120b", 65.2, H100, 1, Asked(1, 53248, 60.80, 2.40)),
    Row("Qwen3-32B", 65.5, H100, 1, Asked(1, 32768, 61.03, 8.00)),
    Row("Qwen3-32B-FP8", 34.3, A100, 1, Asked(2, 40960, 15.99, 5.00)),
    Row("Qwen3-235B-A22B", 470.2, H200, 4, Asked(4, 40960, 109.55, 1.84)),
    Row("Qwen3-235B-A22B-FP8", 236.4, H200, 4, Asked(2, 40960, 110.16, 3.67)),
    Row("Qwen3-VL-235B-A22B", 470.2, H200, 8, Asked(4, 130048, 109.61, 5.83)),
    Row("Qwen3-Coder-480B", 960.3, H200, 8, Asked(8, 183296, 111.96, 5.42)),
    Row("Qwen3.5-27B", 53.8, H100, 2, Asked(2, 262144, 25.08, 8.18)),
    Row("Qwen3.5-27B", 53.8, H200, 1, Asked(1, 262144, 50.13, 16.37)),
    Row("Qwen3.5-35B-A3B", 69.3, H100, 2, Asked(2, 262144, 32.33, 2.58)),
    Row("Qwen3.5-35B-A3B", 69.3, H200, 1, Asked(1, 262144, 64.59, 5.16)),
    Row("Qwen3.5-122B-A10B", 244.2, H100, 8, Asked(8, 262144, 28.55, 3.05)),
    Row("Qwen3.5-122B-A10B", 244.2, H200, 4, Asked(4, 262144, 56.96, 3.09)),
    Row("Qwen3.5-397B-A17B", 792.7, H200, 8, Asked(8, 262144, 92.56, 3.81)),
    Row("MiniMax-M2.5", 230.1, H100, 4, Asked(4, 162816, 53.74, 9.63)),
    Row("MiniMax-M2.5", 230.1, H200, 4, Asked(2, 81920, 107.27, 9.69)),
    Row("MiniMax-M3", 854.0, H200, 8, None),
    Row("MiMo-V2-Flash", 310.3, H200, 4, Asked(4, 262144, 72.44, 2.29)),
    Row("Step-3.7-Flash", 396.0, H200, 8, None),
    Row("Step-3.7-Flash-FP8", 198.0, H200, 8, None),
    Row("Nemotron-3-Nano", 63.2, H100, 1, Asked(2, 262144, 29.42, 1.54)),
    Row("Nemotron-3-Nano", 63.2, H200, 1, Asked(1, 262144, 58.82, 3.07)),
    Row("Nemotron-3-Super", 241.3, H100, 4, Asked(8, 262144, 28.79, 1.07)),
    Row("DeepSeek-V3", 673.2, H200, 8, Asked(8, 163840, 79.31, 10.72)),
    Row("DeepSeek-V3.1-NVFP4", 386.4, B200, 4, Asked(4, 163840, 91.42, 5.36)),
    Row("DeepSeek-V3.2", 674.1, H200, 8, Asked(8, 163840, 80.24, 11.96)),
    Row("DeepSeek-V4-Flash", 156.0, H200, 4, Asked(2, 1048576, 73.76, 10.06)),
    Row("DeepSeek-V4-Pro", 850.7, H200, 8, Asked(8, 617472, 102.18, 12.16)),
    Row("GLM-5-FP8", 746.2, H200, 8, Asked(8, 202752, 88.77, 18.92)),
    Row("GLM-5.2-FP8", 745.6, H200, 8, Asked(8, 293888, 88.32, 25.36)),
    Row("Kimi-K2", 1029.2, H200, 16, Asked(8, 131072, 120.85, 8.58)),
    Row("Kimi-K2.5", 594.2, H200, 8, Asked(8, 262144, 70.98, 17.16)),
    Row("Kimi-K2.6-NVFP4", 594.2, B300, 4, Asked(4, 262144, 139.90, 8.58)),
    Row("Kimi-K3", 1560.0, B300, 8, Asked(8, 858112, 190.98, 22.31)),
]
ASKED = [row for row in ROWS if row.vllm]


def label(row):
    return f"{row.model} on {row.kind.gpu_class}"


def derived(row, scale=1.0):
    weights = checkpoint(MODELS[row.model], row.gigabytes * scale)
    return options_of(spec_with(), weights, Hardware((row.kind,)))[0]


# Encoders and draft layers make a checkpoint a little larger than the language model that vLLM builds.
@pytest.mark.parametrize("scale", [1.0, 1.03])
def test_in_sum_models_get_within_a_tenth_of_their_recipes_gpus(scale):
    profiles = [derived(row, scale).profile for row in ROWS]
    assert sum(each.nodes * each.gpus for each in profiles) == pytest.approx(
        sum(r.recipe for r in ROWS), rel=0.1
    )
    assert all(each.context >= 32768 and each.slots == 256 for each in profiles)


@pytest.mark.parametrize("row", ASKED, ids=label)
def test_what_vllm_computes_fits_the_derived_profile(row):
    profile, _, need = derived(row)
    asked = row.vllm
    assert profile.gpus == asked.tensor, "ask vLLM again, for this number of GPUs"
    assert profile.context <= asked.context, "ask vLLM again, for this context"
    weights, cache = asked.weights / profile.nodes, asked.cache / profile.nodes
    assert weights <= need.weights / GIB <= weights * 1.08
    assert need.kv_cache / GIB >= 0.99 * cache * profile.context / asked.context
    # A share loses 1 GiB to CUDA's context, and of a whole GPU the driver keeps half of one.
    budget = profile.gpu_memory / GIB - 1 if profile.gpu_memory else 0.92 * (row.kind.memory / GIB - 0.5)
    assert budget - weights - cache > 3


@pytest.mark.parametrize("row", ASKED, ids=label)
def test_no_profile_that_vllm_could_start_is_refused(row):
    """Even on a GPU that holds nothing but what vLLM computed."""
    size = int((row.vllm.weights + row.vllm.cache) * GIB / 0.92)
    spec = spec_with(context=row.vllm.context, profiles=[{"engine": "vllm", "gpus": row.vllm.tensor}])
    weights = checkpoint(MODELS[row.model], row.gigabytes)
    check_fit(spec, weights, Hardware((row.kind._replace(memory=size),)))
