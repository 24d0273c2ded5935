import pytest
from pydantic import ValidationError

from llmgw.config.server import EngineSettings, ServerConfig
from llmgw.engines.builds import wanted
from llmgw.proto.reports import Gpu, Machine

CAPABILITIES = {"k80": "3.7", "v100": "7.0", "t4": "7.5", "a100": "8.0", "h100": "9.0", "b300": "10.3"}
NEW, OLD = "580.95.05", "570.86.15"


def machine(driver, *classes):
    gpus = [Gpu(index=n, gpu_class=c, compute_capability=CAPABILITIES[c]) for n, c in enumerate(classes)]
    basics = {"release": "0", "address": "127.0.0.1", "platform": "linux-64", "glibc": "2.36"}
    return Machine(**basics, cpus=1, memory=1, gpus=gpus, driver_version=driver)


def outcome(engine, node, choice="auto", **settings):
    found = wanted(engine, EngineSettings(**settings), node, choice)
    return found.target and (found.target.version, found.target.build, *found.gpu_classes)


@pytest.mark.parametrize(
    ("driver", "classes", "builds"),
    [
        (None, [], ("cpu", None, None)),
        (NEW, ["h100"], ("cuda130", "cu13", "cu13")),
        (NEW, ["t4"], ("cuda130", "cu13", "cu13")),
        (NEW, ["b300"], ("cuda130", "cu13", "cu13")),
        (NEW, ["v100"], ("cuda129", None, None)),
        (NEW, ["v100", "v100", "a100"], ("cuda129", "cu13", "cu13")),
        ("575.57.08", ["b300"], ("cuda129", None, None)),
        (OLD, ["h100"], ("cuda129", "cu129", None)),
        ("525.60.13", ["a100"], ("cuda129", "cu129", None)),
        ("515.105.01", ["a100"], ("cpu", None, None)),
        ("470.256.02", ["k80"], ("cpu", None, None)),
        (None, ["h100"], ("cpu", None, None)),
    ],
)
def test_each_engine_gets_the_build_that_the_driver_and_the_gpus_allow(driver, classes, builds):
    for engine, build in zip(("llamacpp", "vllm", "sglang"), builds, strict=True):
        found = wanted(engine, EngineSettings(), machine(driver, *classes))
        assert (found.target and found.target.build) == build, engine
        assert found.gpu_classes or not classes or ". " in found.detail, "a reason, and a way out"


@pytest.mark.parametrize(
    ("classes", "overrides", "choice", "expected"),
    [
        (["a100"], {"A100": "0.31.0"}, "auto", ("0.31.0", "cu13", "a100")),
        (["a100"], {"a100": "cu129"}, "auto", ("0.32.0", "cu129", "a100")),
        (["a100"], {"a100": "none"}, "auto", None),
        (["a100"], {"a100": "none"}, "cu13", ("0.32.0", "cu13", "a100")),
        (["a100"], {"a100": "0.31.0"}, "cu129", ("0.31.0", "cu129", "a100")),
        (["a100"], {}, "none", None),
        (["b300"], {}, "cu129", None),
        (["a100", "h100", "v100"], {}, "auto", ("0.32.0", "cu13", "a100", "h100")),
        (["a100", "h100"], {"a100": "none"}, "cu129", ("0.32.0", "cu129", "h100")),
        (["a100", "h100", "h100"], {"a100": "0.31.0"}, "auto", ("0.32.0", "cu13", "h100")),
    ],
)
def test_overrides_and_the_nodes_choice_decide_the_version_and_the_gpus(classes, overrides, choice, expected):
    assert outcome("vllm", machine(NEW, *classes), choice, by_gpu_class=overrides) == expected


def test_a_build_that_is_chosen_is_never_swapped_for_another():
    assert outcome("vllm", machine(OLD, "h100"), "cu13") is None
    assert outcome("llamacpp", machine(OLD, "h100"), "cuda130") is None
    assert outcome("llamacpp", machine(NEW, "h100"), "cpu") == ("9222", "cpu")
    assert outcome("llamacpp", machine(None), build="cuda129") == ("9222", "cpu")


def test_a_cuda_llamacpp_may_be_older_than_the_default_but_not_than_a_named_version():
    assert outcome("llamacpp", machine(NEW, "h100")) == ("<=9222", "cuda130", "h100")
    assert outcome("llamacpp", machine(NEW, "h100"), version="9000") == ("9000", "cuda130", "h100")


@pytest.mark.parametrize("settings", [{"build": "cu12"}, {"by_gpu_class": {"v100": "cpu"}}])
def test_a_wrong_build_in_the_configuration_is_refused_with_the_choices(settings):
    with pytest.raises(ValidationError, match="auto, cu13, cu129, none"):
        ServerConfig(engines={"vllm": settings})
