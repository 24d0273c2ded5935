"""A room with a controller and two GPU machines, and the watcher that no test with Slurm runs without."""

import threading
from contextlib import contextmanager, suppress

import psutil

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from llmgw.engines.llamacpp import builds as llamacpp
from tests.support import nvidia
from tests.support.cluster import alive, chat_model
from tests.support.hosts import Lab
from tests.support.room import room_in

JOB = """
echo $USER $CUDA_VISIBLE_DEVICES >$HOME/$SLURM_JOB_ID.began
until [ -e $HOME/$SLURM_JOB_ID.end ]; do sleep 0.1; done
"""


def boot_with_gpus(lab, folder, *names, binds=None):
    """Gives a controller, and then a machine with two stand-in GPUs for each name."""
    (shared := folder / "shared").mkdir(mode=0o755)
    head, *workers = lab.boot("head", *names, binds={"/shared": shared, **(binds or {})})
    for number, host in enumerate(workers, 1):
        cards = nvidia.gpus(2, machine=number)
        host.write("/usr/bin/nvidia-smi", nvidia.script(cards), 0o755)
        host.run("mknod /dev/nvidia0 c 195 0; mknod /dev/nvidia1 c 195 1")
    return head, *workers


@contextmanager
def slurm_room(folder, cache, *, on_gpus=False):
    """With `on_gpus`, llama.cpp is supplied and no model is applied. llmgw gives its own CPU build no GPUs."""
    binds, flags = {}, []
    if on_gpus:
        spec = llamacpp.packages(llamacpp.DEFAULT_VERSION, "cpu").spec
        binds = {"/opt/llama": conda.tool(Cache(cache), [spec], lambda _: None)}
        flags = ["--llamacpp-bin", "/opt/llama/bin/llama-server"]
    with Lab(folder) as lab:
        head, *workers = boot_with_gpus(lab, folder, "g1", "g2", binds=binds)
        with room_in(lab, cache) as room:
            room.add(head, "--no-serve", "--no-node-exporter", "--no-wait")
            room.add(*workers, "--no-node-exporter", *flags)
            room.run("ctl", "operations", f"onboard/{head.address}")
            if not on_gpus:
                room.apply(chat_model())
            room.hosts = {host.name: host for host in lab.hosts}
            yield room


def processes_named(host, name):
    found = []
    with suppress(psutil.Error, AttributeError):
        for process in host._init.children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if process.name() == name else []
    return found


@contextmanager
def watching(hosts):
    """Gives what was seen on each host. On leaving, no host may have had an engine and a job at one moment."""
    seen, both, stop = set(), [], threading.Event()

    def watch():
        while not stop.wait(0.1):
            for host in hosts:
                engines, jobs = processes_named(host, "llama-server"), processes_named(host, "slurm_script")
                seen.update({"engine"} if engines else (), {"job"} if jobs else ())
                # The engine was there before the job was seen, and is there after.
                if jobs and any(alive(engine.pid) for engine in engines):
                    both.append(host.name)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        stop.set()
        watcher.join()
    assert both == []


def slurm_node(room, name):
    found = room.get("/slurm") or {"nodes": []}
    return next((node for node in found["nodes"] if node["node"] == name), {"phase": None})


def submit(room, node, *options, user="alice"):
    command = (
        f"runuser -u {user} -- sbatch --parsable --chdir=/tmp -o /dev/null -w {node} {' '.join(options)}"
    )
    return room.hosts["head"].run(command, input=f"#!/bin/sh\n{JOB}\n").stdout.strip()


def began(room, job):
    return room.hosts["head"].run(f"cat /shared/home/alice/{job}.began", check=False).stdout.strip()


def end(room, job):
    room.hosts["head"].run(f"touch /shared/home/alice/{job}.end")


def set_up_slurm(room):
    room.run("ctl", "accounts", "add", "alice", "--ssh-key", room.lab.identity.with_suffix(".pub"))
    room.run("ctl", "slurm", "shared", "/shared")
    room.run("ctl", "slurm", "users", "llmgw")
    room.run("ctl", "slurm", "enable", "--controller", "head", "--all-nodes")
