"""A stand-in for one vLLM on several machines, since a test host cannot run the real one. Its ranks really meet.

It serves as fake_engine.py does, with these differences. It refuses a model name that it was not given. Rank 0
listens for the others and serves once all have come; if one leaves, it goes on answering HTTP and makes no
token, as after a lost NCCL peer. The others outlive rank 0. Each rank starts a worker that leaves its process
group. `launch.json`, in its folder, records how it was started.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORKER = "sleep 86399"


def files(python, folder):
    """What to write where, for `folder/bin/vllm`."""
    program = (
        f"#!{python}\nimport sys\nsys.path.insert(0, {folder!r})\nimport gpu_engine\ngpu_engine.main()\n"
    )
    sources = {f"{folder}/{name}": (HERE / name).read_text() for name in ("gpu_engine.py", "fake_engine.py")}
    return sources | {f"{folder}/bin/vllm": program}


def _parse(arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in (
        "--nnodes",
        "--node-rank",
        "--master-port",
        "--tensor-parallel-size",
        "--pipeline-parallel-size",
    ):
        parser.add_argument(flag, type=int, required=True)
    for flag in ("--master-addr", "--uds", "--served-model-name"):
        parser.add_argument(flag)
    Path("launch.json").write_text(json.dumps({"argv": arguments, "env": dict(os.environ)}))
    return parser.parse_known_args(arguments)[0]


def _load(model, world, options):
    assert json.loads(Path(model, "config.json").read_text())
    assert world == options.nnodes * len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    Path.home().joinpath(".cache").mkdir(exist_ok=True)
    subprocess.run(["setsid", "--fork", *WORKER.split()], check=True)


def _meet(options, host, port):
    """Returns on rank 0 only."""
    while options.node_rank:
        try:
            link = socket.create_connection((host, port))
        except ConnectionRefusedError:
            time.sleep(0.05)
        else:
            link.sendall(bytes([options.node_rank]))
            threading.Event().wait()
    with socket.create_server((host, port)) as rendezvous:
        links = [rendezvous.accept()[0] for _ in range(1, options.nnodes)]
    assert sorted(link.recv(1)[0] for link in links) == list(range(1, options.nnodes))

    def hang_when_lost(link):
        try:
            link.recv(1)
        finally:
            Path("hung").touch()

    for link in links:
        threading.Thread(target=hang_when_lost, args=(link,), daemon=True).start()


def main():
    import fake_engine

    if sys.argv[1:] == ["--version"]:
        print("0.32.0")
        return
    verb, model, *arguments = sys.argv[1:]
    options = _parse(arguments)
    assert verb == "serve"
    assert ("--headless" in arguments) == bool(options.node_rank)
    _load(model, options.tensor_parallel_size * options.pipeline_parallel_size, options)
    _meet(options, options.master_addr, options.master_port)
    server = fake_engine.UnixServer(options.uds, fake_engine.Handler)
    server.folder, server.model = Path(), options.served_model_name
    server.serve_forever()
