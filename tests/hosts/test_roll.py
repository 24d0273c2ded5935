"""`node roll` on test hosts, which run its scripts and really reboot. The tests share a cluster, in this order."""

import json

import pytest

from tests.support.cluster import chat_model
from tests.support.hosts import Lab
from tests.support.load import steady_load
from tests.support.reboots import firmware_of
from tests.support.room import room_in
from tests.support.slurm_room import began, boot_with_gpus, end, set_up_slurm, slurm_node, submit
from tests.support.waiting import until

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

# A host's /dev is new at each boot.
DEVICES = "c /dev/nvidia0 0666 - - - 195:0\nc /dev/nvidia1 0666 - - - 195:1\n"
COUNTED = "echo $LLMGW_NODE $(id -u) >>/root/{}\n"
GATE = "until [ -e /root/{} ]; do sleep 0.1; done\n"
# As a driver's package does, it breaks nvidia-smi until the reboot.
BREAK_DRIVER = """
cp /usr/bin/nvidia-smi /root/nvidia-smi
cat >/usr/bin/nvidia-smi <<'END'
#!/bin/sh
[ -e /run/broken ] || exec /root/nvidia-smi "$@"
echo Failed to initialize NVML: Driver/library version mismatch; exit 18
END
touch /run/broken
"""


@pytest.fixture(scope="module")
def room(hosts_root, shared_cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("roll")
    with Lab(folder) as lab:
        head, *workers = boot_with_gpus(lab, folder, "g1", "g2")
        for host in workers:
            host.write("/etc/tmpfiles.d/gpus.conf", DEVICES)
        with room_in(lab, shared_cache) as room, firmware_of(lab.hosts) as room.firmware:
            room.add(head, *workers, "--no-node-exporter")
            room.hosts = {host.name: host for host in lab.hosts}
            room.run("ctl", "cordon", "head", "g2")
            room.apply(chat_model())
            room.run("ctl", "uncordon", "head", "g2")
            set_up_slurm(room)
            yield room


def script(room, name, text, encoding="utf-8"):
    (file := room.folder / name).write_bytes(text.encode(encoding))
    return file


def lines(host, name):
    return host.run(f"cat /root/{name}", check=False).stdout.splitlines()


def says(room, id, words):
    def said():
        return any(each["id"] == id and words in each["step"] for each in room.get("/operations"))

    until(said, f"{id} to say {words!r}", 180)


def outcome(room):
    return until(lambda: (roll := room.get("/roll")) and roll["state"] != "running" and roll, "the roll", 300)


def restart_server(room):
    room.kill("server")
    room.start_server()


def test_real_reboots_lose_no_request_and_no_job_with_the_server_killed_at_each_step(room):
    g1, g2 = room.hosts["g1"], room.hosts["g2"]
    room.run("ctl", "slurm", "lend", "g2")
    running = submit(room, "g2", "--gres=gpu:2", "--no-requeue")
    until(lambda: began(room, running), "the first job", 90)
    queued = submit(room, "g2", "--gres=gpu:2")
    text = "#!/bin/bash\n" + COUNTED.format("runs") + BREAK_DRIVER + GATE.format("go")
    update = script(room, "update.sh", text.replace("\n", "\r\n"), "utf-16")
    check = script(room, "check.sh", COUNTED.format("checks") + GATE.format("passed"))
    g2.run("touch /root/go /root/passed")
    with steady_load(room):
        said = room.run("node", "roll", "--all", "--run", update, "--reboot", "--check", check, "--no-wait")
        assert "head is left out: it is Slurm's controller" in said.stderr
        says(room, "maintain/g1/roll", "draining")
        restart_server(room)

        until(lambda: lines(g1, "runs"), "the script", 180)
        g1.run("systemctl kill --kill-whom=main --signal=KILL llmgw-agent")
        restart_server(room)
        until(
            lambda: "health" in [claim["owner"] for claim in room.node("g1")["claims"]],
            "the broken driver",
            90,
        )
        room.firmware.stay_off.add("g1")
        g1.run("touch /root/go")
        until(lambda: room.firmware.boots["g1"], "the reboot", 120)
        room.kill("server")
        until(lambda: g1._keeper is None)
        g1.start()
        room.start_server()

        until(lambda: lines(g1, "checks"), "the check", 180)
        room.kill("server")
        g1.run("touch /root/passed")
        room.start_server()

        says(room, "drain/g2/roll", "Slurm has 1 job there")
        until(lambda: "DRAIN" in room.hosts["head"].run("scontrol show node g2").stdout, "Slurm's drain", 90)
        restart_server(room)
        assert not lines(g2, "runs")
        end(room, running)
        roll = outcome(room)
    room.firmware.stay_off.clear()
    assert roll["step"] == "2 of 2 nodes done, and head left out"
    for name, host in (("g1", g1), ("g2", g2)):
        assert lines(host, "runs") == lines(host, "checks") == [f"{name} 0"]
    assert room.firmware.boots == {"g1": 1, "g2": 1}
    assert "JobState=COMPLETED" in room.hosts["head"].run(f"scontrol show job {running}").stdout
    assert (slurm_node(room, "g2")["phase"], room.node("g1")["status"]) == ("lent", "ready")
    until(lambda: began(room, queued), "the job that waited", 90)
    assert "Restarts=0" in room.hosts["head"].run(f"scontrol show job {queued}").stdout
    end(room, queued)


def test_a_failing_script_stops_the_roll_with_its_output_and_the_same_command_goes_on(room):
    g1, g2 = room.hosts["g1"], room.hosts["g2"]
    text = COUNTED.format("second") + "seq 100000\n[ -e /root/mended ] || { echo no space >&2; exit 100; }\n"
    command = ("node", "roll", "g[1-2]", "--run", script(room, "second.sh", text))
    g1.run("touch /root/mended")
    failed = room.run(*command, status=1)
    assert "  100000\n  no space\n" in failed.stderr
    assert "g2 is kept out: second.sh ended with exit status 100" in failed.stderr
    kept = json.loads(room.run("node", "roll", "--output", "g2", "--json").stdout)["outputs"]["script"]
    assert len(kept) == 64 * 1024
    g2.run("touch /root/mended")
    room.run(*command)
    assert (len(lines(g1, "second")), len(lines(g2, "second"))) == (1, 2)
    assert g2.run("find /var/lib/llmgw-agent/scripts -name script").stdout == ""


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("sleep 1000 & sleep 1000", ("--script-timeout", "6s"), "third.sh was stopped after 6s"),
        ("#!/bin/nothing\n", (), "cannot start it with #!/bin/nothing"),
        ("sync; reboot; sleep 1000", (), "the outcome of third.sh is unknown"),
    ],
    ids=["too slow", "no interpreter", "reboots by itself"],
)
def test_a_script_that_does_not_end_well_stops_it(room, text, flags, words):
    failed = room.run("node", "roll", "g1", "--run", script(room, "third.sh", text), *flags, status=1)
    assert words in failed.stderr
    assert room.hosts["g1"].run("pgrep -x sleep -a | grep 1000", check=False).stdout == ""
    assert room.node("g1")["state"] == "drained"


def test_a_node_that_never_returns_stops_it_and_is_not_rebooted_again(room):
    g1, before = room.hosts["g1"], room.firmware.boots.copy()
    room.firmware.stay_off.add("g1")
    failed = room.run("node", "roll", "g[1-2]", "--reboot", "--reboot-timeout", "5s", status=1)
    assert "g1 is kept out: it was not back 5s after the reboot" in failed.stderr
    g1.start()
    until(lambda: room.node("g1")["state"] == "drained", "g1 to be back", 90)
    room.run("node", "roll", "g1", "--reboot")
    assert room.firmware.boots - before == {"g1": 1}
    assert room.node("g1")["state"] == "ready"
