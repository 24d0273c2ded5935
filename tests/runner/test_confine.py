import os
import pwd
import socket
from pathlib import Path

import pytest

from llmgw.agent import engine_user
from llmgw.proto.runner import LOG_FILE
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run an engine as another user")


def confined(site, script, weights=(), **more):
    """pytest's folder, which holds the program too, is closed to the user."""
    user, program = pwd.getpwnam("nobody"), site.folder / "prefix" / "bin" / "engine"
    program.parent.mkdir(parents=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    limits = engine_user.confinement(user, program, list(weights), [site.folder / "r1" / "run"])
    runner = site.prepare(command=[str(program)], workdir="run", confinement=limits, max_crashes=1, **more)
    engine_user.own_folder(runner.folder / "run", user)
    return runner.start()


def test_the_engine_reads_its_weights_and_nothing_else_and_writes_only_its_own_folder(site):
    blob, link = site.folder / "cache" / "blob", site.folder / "weights" / "model"
    for path in (blob, link):
        path.parent.mkdir()
    blob.write_text("weights\n")
    blob.chmod(0o666)
    link.symlink_to(blob)
    secrets = f"../spec.json ../status.json {site.node.folder}/tls.crt {site.node.folder}/tls.key"
    script = (
        f"exec 2>/dev/null; id -un; grep -E 'NoNewPrivs|CapEff' /proc/self/status; cat {link} {secrets};"
        f"for file in {link} ../planted own; do echo x >$file && echo wrote $file; done"
    )
    said = confined(site, script, [link.parent, link]).reaches("failed").log_tail
    assert said.split() == f"nobody CapEff: {'0' * 16} NoNewPrivs: 1 weights wrote own".split()
    assert (blob.read_text(), blob.stat().st_uid) == ("weights\n", 0)
    assert str(site.folder) not in Path("/proc/self/mounts").read_text()


def test_a_models_variables_reach_the_engine_and_not_the_wrapper_that_is_still_root(site):
    # The loader complains of a missing library once in each program that it starts.
    env = {"LD_PRELOAD": "/no.so"}
    said = confined(site, "true", env=env, secrets=list(env)).reaches("failed").log_tail
    assert said.count("cannot be preloaded") == 1


def test_weights_that_the_user_cannot_read_fail_at_once_by_name(site):
    (private := site.folder / "model.gguf").touch(0o600)
    detail = confined(site, "true", [private]).reaches("failed").detail
    assert detail.startswith(f"the user nobody, whom engines run as, cannot read {private}; let")


def test_the_runner_sends_nothing_through_a_link_to_a_socket_of_roots(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    with socket.socket(socket.AF_UNIX) as roots:
        roots.bind("roots.sock")
        roots.listen()
        roots.settimeout(30)
        runner = confined(site, "ln -s ../../roots.sock engine.sock; echo linked; exec sleep 600")
        until((runner.folder / LOG_FILE).exists)
        with roots.accept()[0] as connection:
            assert connection.recv(100) == b""
    assert runner.status.state == "loading"
