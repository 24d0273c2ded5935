"""A node's half of the handover, against real Slurm. One node has the gate, and one is a site's, with none."""

import itertools
import json
import re
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from llmgw.agent.slurm import gate
from llmgw.proto.slurm_node import DesiredState, ObservedState
from tests.support import handover_agent, site_slurm
from tests.support.hosts import Lab
from tests.support.waiting import until

NUMBERS = itertools.count(1)


class Node:
    def __init__(self, host, name, kind):
        self.host, self.name, self.kind = host, name, kind

    def start_agent(self):
        self.host.write("/root/agent.py", Path(handover_agent.__file__).read_text())
        command = f"/bundle/bin/python -I /root/agent.py {self.name} {self.kind}"
        self.host.run(f"systemctl stop agent; rm -rf /run/agent; systemd-run --unit=agent {command}")
        until(lambda: self.has("/run/agent/view"), "the agent")

    def has(self, path):
        return self.host.run(f"test -e {path}", check=False).returncode == 0

    def order(self, want, **more):
        desired = DesiredState(want=want, number=next(NUMBERS), **more)
        place = f"/run/agent/{desired.number}"
        self.host.run(f"cat >{place}; mv {place} {place}.order", input=desired.model_dump_json())
        return f"/run/agent/done-{desired.number}"

    def result(self, order):
        until(lambda: self.has(order), order, timeout=60)
        return self.host.read(order)

    def apply(self, want, **more):
        assert self.result(self.order(want, **more)) == "holds"

    def view(self):
        return ObservedState.model_validate_json(self.host.read("/run/agent/view"))

    def waits_for(self, words):
        until(lambda: words in self.view().waiting, f"{self.name} to say {words!r}", timeout=60)

    def is_slurms(self):
        return json.loads(self.host.read("/var/lib/agent/ledger.json"))["slurm"]["has_node"]

    def state(self):
        return site_slurm.state(self.host, self.name)

    def reason(self):
        return site_slurm.reason(self.host, self.name)

    def update(self, settings):
        self.host.run(f"scontrol update NodeName={self.name} {settings}")

    def submit(self, label, options="", launcher=""):
        """The job runs until `finish`."""
        loop = f"touch /tmp/{label}.began; until test -e /tmp/{label}.end; do sleep 0.1; done"
        return site_slurm.submit(self.host, f"{launcher} sh -c '{loop}'", f"-w {self.name} {options}")

    def run(self, label, options="", launcher=""):
        job = self.submit(label, options, launcher)
        until(lambda: self.has(f"/tmp/{label}.began"), f"job {label} to start", timeout=60)
        return job

    def finish(self, label):
        self.host.run(f"touch /tmp/{label}.end")

    def runs(self, label):
        return self.host.run(f"pgrep -f '/tmp/{label}[.]end'", check=False).returncode == 0

    def job_is(self, job, state):
        until(lambda: site_slurm.job_state(self.host, job) == state, f"job {job} to be {state}", timeout=60)

    def slurmd(self):
        return self.host.run(
            "systemctl is-active slurmd; systemctl is-enabled slurmd", check=False
        ).stdout.split()


@pytest.fixture(scope="module")
def pair(unpacked, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("handover")) as lab:
        a, b = lab.boot("a", "b", binds={"/bundle": unpacked})
        for host in (a, b):
            host.write(gate.PROLOG, "#!/bin/sh\n", 0o755)
            host.write(gate.EPILOG, "#!/bin/sh\n", 0o755)
        site_slurm.set_up(a, {"gated": a, "site": b}, f"Prolog={gate.PROLOG}\nEpilog={gate.EPILOG}")
        gated, site = Node(a, "gated", "managed"), Node(b, "site", "existing")
        site.run("early")
        gated.start_agent()
        site.start_agent()
        yield gated, site


@pytest.fixture
def gated(pair):
    return pair[0]


@pytest.fixture
def site(pair):
    return pair[1]


def test_a_node_that_comes_with_a_job_is_drained_and_stays_slurms_until_the_job_has_ended(site):
    site.waits_for("1 job still running")
    assert (site.is_slurms(), site.state(), site.runs("early")) == (True, "draining", True)
    site.finish("early")
    until(lambda: not site.is_slurms(), "the node")
    assert site.reason().startswith("llmgw:")


def test_a_job_that_slips_through_a_manual_resume_is_turned_away_and_runs_once_the_node_is_lent(gated):
    gated.apply("ours")
    gated.host.run("touch /run/agent/asleep")
    job = gated.submit("slip")
    gated.update("State=RESUME")
    until(lambda: gated.reason() == "Prolog error", "the gate")
    gated.host.run("rm /run/agent/asleep")
    until(lambda: gated.reason().startswith("llmgw:"), "llmgw's drain")
    gated.job_is(job, "PENDING")
    assert not gated.has("/tmp/slip.began")

    gated.apply("open")
    until(lambda: gated.has("/tmp/slip.began"), "the job")
    gated.finish("slip")
    gated.job_is(job, "COMPLETED")


def test_without_a_gate_a_job_that_slips_through_is_requeued(site):
    site.apply("ours")
    site.host.run("touch /run/agent/asleep")
    site.update("State=RESUME")
    job = site.run("slip")
    site.host.run("rm /run/agent/asleep")
    site.job_is(job, "PENDING")
    assert (site.runs("slip"), site.reason()[:6], site.is_slurms()) == (False, "llmgw:", False)
    site.host.run(f"scancel {job}")


def test_a_take_back_waits_for_the_last_job_and_the_gpus_memory_and_can_be_reversed(gated):
    gated.apply("open")
    job = gated.run("long")
    gated.apply("closed")
    assert (gated.state(), gated.runs("long")) == ("draining", True)

    first = gated.order("ours")
    gated.waits_for("1 job still running")
    gated.apply("open")
    assert gated.result(first) == "overtaken"
    assert gated.state().rstrip("*") == "mixed"

    gated.host.write("/run/agent/gpu-memory", "GPU 0 is in use")
    second = gated.order("ours")
    gated.finish("long")
    gated.waits_for("GPU 0 is in use")
    assert gated.is_slurms()
    gated.host.run("rm /run/agent/gpu-memory")
    assert gated.result(second) == "holds"
    gated.job_is(job, "COMPLETED")
    settled = ObservedState(connected=True, state="IDLE+DRAIN", jobs=0, met=int(second.rpartition("-")[2]))
    until(lambda: gated.view() == settled, "the report")


def test_a_reservation_keeps_long_jobs_out_and_a_deadline_requeues_or_cancels_the_rest(site):
    def reservations():
        return re.findall(r"ReservationName=(\S+)", site.host.run("scontrol show reservation").stdout)

    end = int(time.time()) + 3600
    site.apply("open", until=end + 60)
    site.apply("open", until=end)
    assert reservations() == [f"llmgw-site-{end}"]
    overlong = site.submit("overlong", "--time=120")
    requeued, cancelled = site.run("task", "--array=1"), site.run("once", "--no-requeue")
    assert not site.has("/tmp/overlong.began")

    site.apply("ours", requeue=True)
    assert (site.runs("task"), site.runs("once"), site.is_slurms()) == (False, False, False)
    site.job_is(requeued, "PENDING")
    site.job_is(cancelled, "CANCELLED")
    assert reservations() == []
    site.host.run(f"scancel {overlong} {requeued}")


def test_an_operators_drain_survives_a_lend_and_a_take_back_and_an_outages_does_not(site):
    site.update("State=DRAIN Reason='bad fan'")
    for want in ("open", "ours", "open"):
        site.apply(want)
        site.waits_for("bad fan")
        assert (site.state().rstrip("*"), site.reason()) == ("drained", "bad fan")

    site.update("State=RESUME")
    site.update("State=DOWN Reason='Node unexpectedly rebooted'")
    site.start_agent()
    until(lambda: site.state() == "idle", "the node to be resumed")


def test_a_controller_that_hangs_keeps_no_node_and_finds_them_drained_on_its_return(gated, site):
    for node in (gated, site):
        node.apply("open")
    finishing, overdue = site.run("finishing"), gated.run("overdue", launcher="srun")
    gated.host.run("systemctl kill --kill-who=main --signal=STOP slurmctld")
    site.start_agent()
    patient, urgent = site.order("ours"), gated.order("ours", requeue=True)
    assert gated.result(urgent) == "holds"
    assert not gated.runs("overdue")
    site.waits_for("1 job still running, and Slurm's controller does not answer")
    assert (site.is_slurms(), site.slurmd()) == (True, ["active", "enabled"])
    site.finish("finishing")
    assert site.result(patient) == "holds"
    for node in (gated, site):
        active, enabled = node.slurmd()
        assert (node.is_slurms(), active == "active", enabled) == (False, False, "disabled")

    gated.host.run("systemctl kill --kill-who=main --signal=CONT slurmctld")
    for node in (gated, site):
        node.order("ours")
    for node in (gated, site):
        until(lambda node=node: node.slurmd() == ["active", "enabled"], "slurmd")
        assert node.reason().startswith("llmgw:")
    site.job_is(finishing, "COMPLETED")
    gated.job_is(overdue, "PENDING")


def copies(node, name):
    return node.host.run(f"cat /tmp/{name}.requeued-*", check=False).stdout


def test_a_site_whose_jobs_overwrite_their_output_keeps_a_copy_of_the_requeued_run(gated, site):
    site.host.run("squeue -h -o %A | xargs -r scancel")
    site.apply("open")
    script = (
        "trap 'echo saved; exit' TERM; echo out $SLURM_RESTART_COUNT; echo err >&2;"
        "srun -o /tmp/step.txt sh -c 'echo step; exec sleep 1000' & while :; do sleep 0.1; done"
    )
    job = site_slurm.submit(site.host, script, "-w site -J 'a $b' -o '/tmp/%x.txt' -e /tmp/err.txt")
    until(lambda: site.host.run("cat /tmp/step.txt", check=False).stdout, "the job's step")
    site.apply("ours", requeue=True)
    until(lambda: copies(site, "'a $b.txt'") == "out\nsaved\n", "the job's last words")
    assert copies(site, "err.txt").startswith("err\n")
    assert copies(site, "step.txt").startswith("step\n")
    assert set(site.host.run("stat -c %U /tmp/*.requeued-*").stdout.split()) == {"admin"}
    site.host.run(f"scancel {job}")


@pytest.mark.long
def test_the_output_is_also_kept_when_a_deadline_passes_without_the_controller(gated, site):
    site.apply("open")
    job = site_slurm.submit(site.host, "echo alone; sleep 1000", "-w site -o /tmp/alone.txt")
    until(lambda: site.host.run("cat /tmp/alone.txt", check=False).stdout, "the job")
    gated.host.run("systemctl kill --kill-who=main --signal=STOP slurmctld")
    site.apply("ours", requeue=True)
    gated.host.run("systemctl kill --kill-who=main --signal=CONT slurmctld")
    assert copies(site, "alone.txt") == "alone\n"
    site.order("ours")
    until(lambda: site.slurmd() == ["active", "enabled"], "slurmd")
    site.host.run(f"scancel {job}")


def saving_job(node, label):
    """On SIGTERM it notes that, and saves its state until `finish`."""
    save = f"echo term >>/tmp/{label}.out; until test -e /tmp/{label}.end; do sleep 0.1; done; exit"
    script = f"trap '{save}' TERM; echo began >>/tmp/{label}.out; while :; do sleep 0.1; done"
    job = site_slurm.submit(node.host, script, f"-w {node.name}")
    until(lambda: node.has(f"/tmp/{label}.out"), "the job")
    return job


def requeues(node):
    text = node.host.run("cat /var/lib/agent/slurm/requeues.json", check=False).stdout
    return json.loads(text)["total"] if text else 0


@contextmanager
def controller_frozen(gated):
    gated.host.run("systemctl kill --kill-who=main --signal=STOP slurmctld")
    try:
        yield
    finally:
        gated.host.run("systemctl kill --kill-who=main --signal=CONT slurmctld")


def test_a_job_that_cannot_be_requeued_can_be_left_to_end_while_another_saves_its_state(site):
    site.apply("open")
    once, saving, before = site.run("spared", "--no-requeue"), saving_job(site, "saver"), requeues(site)
    order = site.order("ours", requeue=True, cancels=False)
    site.waits_for(f"2 jobs still running; left to end, since Slurm cannot requeue it: job {once}")
    until(lambda: site.host.read("/tmp/saver.out") == "began\nterm\n", "the signal")
    site.finish("saver")
    site.job_is(saving, "PENDING")
    assert (site.runs("spared"), site.is_slurms(), requeues(site)) == (True, True, before + 1)
    site.finish("spared")
    assert site.result(order) == "holds"
    site.job_is(once, "COMPLETED")
    site.host.run(f"scancel {saving}")


@pytest.mark.long
def test_a_heterogeneous_job_is_requeued_from_any_of_its_nodes(gated, site):
    for node in (gated, site):
        node.apply("open")
    job = site_slurm.submit(site.host, "sleep 1000", "-w gated : -w site")
    site.job_is(job, "RUNNING\nRUNNING")
    site.apply("ours", requeue=True, cancels=False)
    site.job_is(job, "PENDING\nPENDING")
    site.host.run(f"scancel {job}")


@pytest.mark.long
def test_without_the_controller_a_take_back_that_may_not_cancel_ends_no_job(gated, site):
    site.apply("open")
    job = site.run("kept", "--no-requeue")
    with controller_frozen(gated):
        order = site.order("ours", requeue=True, cancels=False)
        site.waits_for("left to end, since only the controller can requeue a job")
        # This node has no job, so its take-back ends once the agents have given up on the controller.
        gated.apply("ours")
        assert (site.runs("kept"), site.slurmd()) == (True, ["active", "enabled"])
        site.finish("kept")
        assert site.result(order) == "holds"
    for node in (gated, site):
        node.order("ours")
        until(lambda node=node: node.slurmd() == ["active", "enabled"], "slurmd")
    site.job_is(job, "COMPLETED")


@pytest.mark.long
@pytest.mark.parametrize("silent_from", ["the start", "the signal"])
def test_a_job_gets_one_signal_and_time_to_save_although_the_controller_is_silent(gated, site, silent_from):
    label = silent_from.split()[-1]
    for node in (gated, site):
        node.apply("open")
    job = saving_job(site, label)

    def take_back():
        order = site.order("ours", requeue=True)
        until(lambda: "term" in site.host.read(f"/tmp/{label}.out"), "the signal")
        return order

    order = take_back() if silent_from == "the signal" else None
    with controller_frozen(gated):
        order = order or take_back()
        gated.apply("ours")
        assert site.host.run("pgrep -x slurm_script", check=False).stdout
        site.finish(label)
        assert site.result(order) == "holds"
    for node in (gated, site):
        node.order("ours")
        until(lambda node=node: node.slurmd() == ["active", "enabled"], "slurmd")
    # A controller that has missed a job's exit asks again only after a minute or two.
    until(lambda: site_slurm.job_state(site.host, job) == "PENDING", "the job to be pending", timeout=200)
    assert site.host.read(f"/tmp/{label}.out") == "began\nterm\n"
    site.host.run(f"scancel {job}")


@pytest.mark.long
def test_a_sites_power_saving_never_switches_the_node_off(gated, site):
    """`gated` stands for the site's other nodes, which are switched off as ever."""

    def shown():
        return site.host.run("scontrol show node site").stdout

    def stays_on():
        idle_since = re.search(r"LastBusyTime=\S+", shown())[0]
        until(lambda: idle_since not in shown(), "the idle time to start again")
        assert "POWER" not in shown()

    site.apply("ours")
    gated.host.write("/usr/local/bin/suspend", '#!/bin/sh\necho "$1" >>/tmp/suspended\n', 0o755)
    saving = "SuspendProgram=/usr/local/bin/suspend\nResumeProgram=/bin/true\nSuspendTime=12\n"
    for node in (gated, site):
        node.host.run("cat >>/etc/slurm/slurm.conf", input=saving)
    gated.host.run("systemctl restart slurmctld")
    site.host.run("systemctl restart slurmd")
    site.start_agent()
    job = site.submit("waiting")
    until(lambda: gated.has("/tmp/suspended"), "power saving")
    stays_on()
    assert not site.has("/tmp/waiting.began")
    site.host.run(f"scancel {job}")
    site.apply("open")
    stays_on()
    gated.host.run("scontrol update NodeName=site State=DRAIN Reason='bad fan'")
    stays_on()
    until(lambda: site.reason() == "bad fan", "the operator's drain")
    assert gated.host.read("/tmp/suspended") == "gated\n"
