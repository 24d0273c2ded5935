"""What `apply` says of a model's memory and engine, for the fleet in the store."""

import asyncio

import pytest

from llmgw.control.models import changes
from llmgw.control.models.previews import estimate_lines
from llmgw.control.planning import fleet
from llmgw.proto.reports import Gpu, InstalledEngine
from llmgw.proto.views import ApplyRequest
from llmgw.store import nodes
from llmgw.util.errors import Refused
from tests.artifacts.models import save_llama
from tests.support.stored import add_node


def test_a_model_that_only_vllm_loads_is_refused_until_a_node_has_a_gpu(state, tmp_path):
    spec = {"name": "m", "source": f"file:{save_llama(tmp_path / 'model', model_type='qwen3')}"}

    def apply(dry_run):
        return asyncio.run(changes.apply(state, "test", ApplyRequest(models=[spec], dry_run=dry_run)))[0]

    with pytest.raises(Refused, match=r'model m: .*architecture "qwen3"'):
        apply(True)
    with state.store.writing() as db:
        add_node(db, "g1", gpus=[Gpu(index=0, gpu_class="l4", memory=24 * 2**30, compute_capability="8.9")])
        engines = {"vllm": InstalledEngine(version="0.32.0")}
        nodes.save(db, nodes.get(db, "g1").model_copy(update={"engines": engines}))
    change = apply(True)
    shown = "".join(f"{line}\n" for line in estimate_lines("m", change.estimate))
    assert all(words in shown for words in ("1. vllm on ", " of 1 l4 GPU", "KV cache", "overhead"))
    apply(False)
    with state.store.writing() as db:
        (model,) = fleet.snapshot(db, state.config).models
    assert model.profiles == tuple(entry.profile for entry in change.estimate.profiles)
    assert model.profiles[0].gpu_memory >= change.estimate.profiles[0].need.total
