import pytest

from llmgw.engines.vllm.builds import choose


@pytest.mark.parametrize(
    ("version", "driver", "capabilities", "build", "limited"),
    [
        ("0.32.0", "580.65.06", ["9.0"], "cu13", False),
        ("0.33.0", "595.84", ["12.1"], "cu13", False),
        ("0.32.0", "575.51.03", ["8.0", "7.5"], "cu129", False),
        ("0.32.0.post1", "575.51.02", ["8.9"], "cu129", True),
        ("0.32.0", "525.60.13", [None], "cu129", True),
    ],
)
def test_the_build_is_the_newest_that_the_driver_runs(version, driver, capabilities, build, limited):
    chosen = choose(version, driver, capabilities)
    assert (chosen.name, bool(chosen.caveat)) == (build, limited)


@pytest.mark.parametrize(
    ("version", "driver", "capabilities", "reason", "fix"),
    [
        ("0.33.0", "575.57.08", ["9.0"], "only for CUDA 13", "0.32.0"),
        ("0.32.0", "580.65.06", ["9.0", "7.0"], "7.0", "llama.cpp"),
        ("0.32.0", "575.57.08", ["10.3"], "needs CUDA 13", "580"),
        ("0.32.0", "470.256.02", ["8.0"], "neither", "580"),
        ("0.32.0", None, ["8.0"], "unknown", "nvidia-smi"),
        ("0.32.0", "580.65.06", [], "no usable", "llama.cpp"),
    ],
)
def test_where_no_build_runs_it_says_why_and_what_to_do(version, driver, capabilities, reason, fix):
    refusal = choose(version, driver, capabilities)
    assert reason in refusal.reason and fix in refusal.fix
