"""llmgw's own install of the makers' wheels, as far as it can go on a machine with no GPU."""

import os
import subprocess

from llmgw.engines import proof, toolchain
from tests.support.real_engines import install


def test_a_node_installs_the_engine_and_its_proof_fails_for_want_of_a_gpu(engine):
    operation, view = install.install_on_a_node(engine)
    assert (operation["state"], view["state"], view["version"]) == ("failed", "failed", None)
    # So torch has loaded all of its libraries, and has asked for the driver.
    assert (
        "computing on GPU 0 failed with exit code 1: RuntimeError: Found no NVIDIA driver" in view["detail"]
    )


def test_the_install_has_the_version_that_was_asked_for(engine):
    prefix = install.prefix(engine)
    ask = f"from importlib.metadata import version; print(version({engine!r}))"
    found = subprocess.check_output([prefix / "bin/python", "-I", "-c", ask], env={}, text=True)
    assert found.strip() == install.target(engine).version


def test_the_installs_compilers_build_the_proofs_kernel(engine, tmp_path):
    """This is the proof's last step, and the only one that needs no GPU."""
    prefix = install.prefix(engine)
    env = {"PATH": f"{prefix}/bin:{os.defpath}", "CUDA_HOME": toolchain.cuda_home(prefix)}
    subprocess.run([prefix / "bin/python", "-I", "-c", proof.NVCC], cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "k.so").read_bytes().startswith(b"\x7fELF")
