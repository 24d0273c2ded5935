import time

import pytest

from llmgw.control import cancelling, installs
from llmgw.proto.calls import Outcome
from llmgw.proto.installs import BuildRequest
from llmgw.proto.reports import Gpu, InstalledEngine
from llmgw.store import nodes, operations
from llmgw.util.errors import BadInput, Refused
from tests.support.stored import add_node, at_once

VLLM = "install/n1/vllm"
H100 = Gpu(index=0, gpu_class="h100", compute_capability="9.0")
CU13 = InstalledEngine(version="0.32.0", build="cu13")


def report(db, state, engines=None, **machine):
    add_node(db, "n1", **{"gpus": [H100], "driver_version": "580.95.05", **machine})
    nodes.save(db, node := nodes.get(db, "n1").model_copy(update={"engines": engines or {}}))
    installs.ensure(db, state.config, node)
    return views(db, state)


def views(db, state):
    return installs.states(state.config, nodes.get(db, "n1"), installs.by_id(db))


def choose(db, state, engine, build):
    return installs.choose(db, state.config, "ada", ["n1"], BuildRequest(engine=engine, build=build))[0]


def fail(db):
    generation = operations.get(db, VLLM).generation
    assert operations.finish(db, Outcome(id=VLLM, generation=generation, step="it broke", failed=True))


def test_a_node_with_no_gpu_starts_no_install_of_the_engines_for_gpus(db, state):
    found = report(db, state, gpus=[], driver_version=None)
    assert [view.state for view in found.values()] == ["installing", "unsupported", "unsupported"]
    assert list(installs.by_id(db)) == ["install/n1/llamacpp"]


def test_a_failed_install_is_tried_ever_more_rarely_and_then_waits_for_a_change(db, state, monkeypatch):
    clock = [time.time()]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    report(db, state)
    fail(db)
    assert report(db, state)["vllm"].state == "failed"
    tried = []
    for tick in range(1, 300):
        clock[0] += 301
        at_once(db, installs.prepare_retry, state.config, 300)
        if operations.get(db, VLLM).state == "running":
            tried.append(tick)
            fail(db)
    assert tried == [1, 3, 7, 15, 31, 63, 127]
    assert report(db, state, driver_version="590.44.01")["vllm"].state == "installing"
    fail(db)
    assert choose(db, state, "vllm", "auto").operation == VLLM


def test_an_install_that_the_new_driver_cannot_run_is_not_offered_while_its_successor_comes(db, state):
    assert report(db, state, {"vllm": CU13})["vllm"].gpu_classes == ["h100"]
    view = report(db, state, {"vllm": CU13}, driver_version="570.86.15")["vllm"]
    assert (view.state, view.version, view.gpu_classes) == ("installing", None, [])
    assert installs.attempt_of(operations.get(db, VLLM)).target.build == "cu129"


def test_a_llamacpp_for_the_cpu_is_offered_no_gpu_and_a_fault_of_the_gpus_does_not_bring_it_back(db, state):
    view = report(db, state, {"llamacpp": InstalledEngine(version="9222", build="cpu")})["llamacpp"]
    assert (view.state, view.version, view.gpu_classes) == ("installing", "9222", [])
    cuda = {"llamacpp": InstalledEngine(version="7700", asked="<=9222", build="cuda130")}
    assert report(db, state, cuda)["llamacpp"].gpu_classes == ["h100"]
    view = report(db, state, cuda, gpus=[H100.model_copy(update={"unusable": "ECC errors"})])["llamacpp"]
    assert (view.state, view.build) == ("ready", "cuda130")


def test_none_withdraws_an_engine_until_auto_clears_it(db, state):
    report(db, state, {"vllm": CU13})
    view = choose(db, state, "vLLM", "none").view
    assert (view.state, view.version, view.choice, view.chosen_by) == ("unsupported", None, "none", "ada")
    chosen = choose(db, state, "vllm", "auto")
    assert (chosen.view.version, chosen.view.chosen_by, chosen.operation) == ("0.32.0", None, None)


@pytest.mark.parametrize(("have", "shown"), [(None, "unsupported"), ("0.31.0", "ready")])
def test_a_cancelled_install_is_not_a_failure_and_waits_for_the_operator(db, state, have, shown):
    engines = {"vllm": CU13.model_copy(update={"version": have})} if have else {}
    assert report(db, state, engines)["vllm"].state == "installing"
    cancelling.cancel(db, "ada", VLLM)
    view = report(db, state, engines)["vllm"]
    assert (view.state, view.version, view.detail.startswith("cancelled by ada")) == (shown, have, True)
    assert choose(db, state, "vllm", "auto").operation == VLLM


def test_wrong_choices_and_the_operators_own_engines_are_refused(db, state):
    supplied = {"vllm": InstalledEngine(version="0.9", supplied=True)}
    assert list(report(db, state, supplied, disabled_engines=["sglang"])) == ["llamacpp", "vllm"]
    assert list(installs.by_id(db)) == ["install/n1/llamacpp"]
    for engine, build, kind, words in [
        ("tgi", "auto", BadInput, "llamacpp, vllm, sglang"),
        ("sglang", "cu129", BadInput, "auto, none"),
        ("vllm", "cu13", Refused, "supplied"),
        ("sglang", "none", Refused, "disable_engines"),
    ]:
        with pytest.raises(kind, match=words):
            choose(db, state, engine, build)
    assert installs.by_id(db).choices == {}
