"""One cluster, booted once. Each test leaves it converged, and needs only the fixture."""

import json
import secrets
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmgw.proto.slurm_node import DesiredSetup, Gres, Hardware, Layout, Member
from tests.support.hosts import Lab
from tests.support.waiting import until

CALL = """
import json, sys
from pathlib import Path
from llmgw.agent.slurm import daemons
from llmgw.util.errors import LlmgwError
from llmgw.proto.slurm_node import DesiredSetup
orders, state, error = DesiredSetup.model_validate_json(sys.stdin.read()), Path("/var/lib/agent/slurm"), None
try:
    if sys.argv[1] == "converge":
        daemons.converge(orders, state)
    elif sys.argv[1] == "leave":
        daemons.leave(state)
except LlmgwError as refusal:
    error = str(refusal)
found = daemons.hardware()
print(json.dumps({"error": error, "units": daemons.observe(orders), "hardware": found and found.model_dump()}))
"""
KEY = secrets.token_hex(64)
LEDGER = "/var/lib/agent/ledger.json"
ADMITS = '{"slurm":{"admits":true,"number":1}}\n'
RUNNING = {"munge": "active", "slurmctld": "active", "slurmdbd": "active", "mariadb": "active"}


class Site:
    """`head` controls, and runs jobs only when it is a member. Slurm's names are not the hostnames."""

    def __init__(self, head, node):
        self.head, self.node = head, node
        self.names = {head: "first", node: "gpu-1"}
        self.hardware = {}
        self.members = None

    def orders(self, host, **changes):
        layout = None
        if self.members is not None:
            layout = Layout(
                cluster="Test-1",
                partition="batch",
                controller_hostname=self.head.hostname,
                controller_address=self.head.address,
                members=[self.member(each) for each in self.members],
            )
        orders = DesiredSetup(
            digest="",
            existing=False,
            name=self.names[host],
            is_controller=host is self.head,
            controller_address=layout and self.head.address,
            layout=layout,
            munge_key=KEY,
        )
        return orders.model_copy(update=changes)

    def member(self, host):
        gpus = [Gres(minor=minor, gpu_class="H100 SXM") for minor in (1, 3) if host is self.node]
        return Member(name=self.names[host], address=host.address, hardware=self.hardware[host], gpus=gpus)

    def call(self, host, action, **changes):
        command = shlex.join(["/bundle/bin/python", "-I", "-c", CALL, action])
        done = host.run(f"umask 077; {command}", input=self.orders(host, **changes).model_dump_json())
        assert KEY not in done.stdout + done.stderr
        return json.loads(done.stdout)

    def converge(self, members):
        self.members = members
        with ThreadPoolExecutor() as pool:
            reports = list(pool.map(lambda host: self.call(host, "converge"), self.names))
        for host, report in zip(self.names, reports, strict=True):
            assert report["error"] is None
            assert set(report["units"].values()) == {"active"}
            self.hardware[host] = Hardware(**report["hardware"])
        return [report["units"] for report in reports]

    def state(self, name):
        return self.head.run(f"sinfo -h -N -n {name} -o '%T %E'").stdout.strip()

    def lend(self):
        self.node.write(LEDGER, ADMITS)
        self.head.run("scontrol update NodeName=gpu-1 State=RESUME", check=False)
        until(lambda: self.state("gpu-1") == "idle none", "the node to be idle")

    def submit(self, script, options=""):
        command = f"sbatch --parsable --chdir /tmp {options} --wrap {shlex.quote(script)}"
        return self.head.run(f"runuser -u admin -- {command}").stdout.strip()

    def job(self, number):
        return self.head.run(f"scontrol -o show job {number}").stdout


def starts(host, *units):
    """Not their pids: from 23.11, Slurm's daemons fork a successor at each reconfigure."""
    return host.run(f"systemctl show -p InvocationID --value {' '.join(units)}").stdout.split()


def enabled(host):
    said = host.run("systemctl list-unit-files --state=enabled --no-legend 'slurm*' 'munge*' 'maria*'", False)
    return {line.partition(".")[0] for line in said.stdout.splitlines()}


@pytest.fixture(scope="module")
def site(unpacked, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("slurm")) as lab:
        site = Site(*lab.boot("head", "node", binds={"/bundle": unpacked}))
        site.node.run("mknod /dev/nvidia1 c 195 1; mknod /dev/nvidia3 c 195 3")
        site.node.run("dpkg --purge --force-depends slurmd munge; apt-get update; apt-get -y install munge")
        site.head.run("dpkg --purge --force-depends munge")
        site.package_key = site.node.run("sha256sum /etc/munge/munge.key").stdout
        assert site.call(site.node, "observe")["hardware"] is None
        assert site.converge(None) == [{"munge": "active"}] * 2
        assert enabled(site.node) == {"munge"}
        # Once, with the cluster's key: the install did not start it with the package's.
        assert site.head.run("journalctl -u munge -o cat").stdout.count("Started munge") == 1
        # As its package leaves it, had llmgw just installed it.
        site.head.run("systemctl enable --now mariadb.socket")
        assert site.converge([]) == [{"munge": "active"}] * 2
        assert site.converge([site.node]) == [RUNNING, {"munge": "active", "slurmd": "active"}]
        until(lambda: site.state("gpu-1") == "drained llmgw: not lent", "the node to enter drained")
        yield site


@pytest.mark.long
def test_a_job_and_its_lent_node_outlast_a_new_member_which_enters_drained(site):
    site.lend()
    waiting = "echo $SLURM_JOB_GPUS >seen; until [ -e go ]; do sleep 0.1; done"
    number = site.submit(waiting, "--gres gpu:h100_sxm:2")
    until(lambda: site.node.run("cat /tmp/seen", check=False).stdout.count(",") == 1, "the job to start")
    before = starts(site.head, "munge", "slurmdbd", "mariadb") + starts(site.node, "munge", "slurmd")

    site.converge([site.node, site.head])
    until(lambda: site.state("first") == "drained llmgw: not lent", "the new node to enter drained")
    assert starts(site.head, "munge", "slurmdbd", "mariadb") + starts(site.node, "munge", "slurmd") == before
    assert "NodeName=first " in site.node.read("/run/slurm/conf/slurm.conf")

    fewer = site.orders(site.head).layout.model_copy(deep=True)
    fewer.members[0].gpus.pop()
    assert "would abort its jobs" in site.call(site.head, "converge", layout=fewer)["error"]
    site.head.write("/usr/local/bin/squeue", "#!/bin/sh\necho timed out >&2; exit 1\n", 0o755)
    assert "timed out" in site.call(site.head, "converge", layout=fewer)["error"]
    site.head.run("rm /usr/local/bin/squeue")

    controller = starts(site.head, "slurmctld", "slurmd")
    site.converge([site.head, site.node])
    assert starts(site.head, "slurmctld", "slurmd") == controller

    site.node.run("systemctl restart slurmd")
    site.head.run("systemctl restart slurmctld; scontrol reconfigure")
    until(lambda: site.state("first") == "drained llmgw: not lent", "the drain to outlast a restart")
    until(lambda: site.state("gpu-1") in ("mixed none", "allocated none"), "the lent node to stay open")

    site.node.run("touch /tmp/go")
    fields = f"sacct -a -n -X -P -j {number} -o User,State,AllocTRES"
    record = until(lambda: "COMPLETED" in (said := site.node.run(fields).stdout) and said, "the job's record")
    assert record.startswith("admin|") and "gres/gpu=2" in record
    assert site.converge([site.node])[0] == RUNNING
    assert "slurmd" not in enabled(site.head)


@pytest.mark.long
def test_the_database_has_no_port_and_the_key_stays_out_of_the_journal(site):
    assert ":3306 " not in site.head.run("ss -ltn").stdout
    assert KEY not in site.head.journal(10_000)
    assert site.head.run("stat -c '%U %a' /etc/munge/munge.key").stdout == "munge 400\n"


@pytest.mark.long
def test_a_job_that_the_prolog_turns_away_is_requeued_and_not_held(site):
    site.lend()
    site.node.run(f"rm {LEDGER}")
    number = site.submit("touch ran")
    job = until(
        lambda: "Restarts=1" in (said := site.job(number)) and "=PENDING" in said and said, "a requeue"
    )
    assert "Priority=0 " not in job
    site.node.run("test ! -e /tmp/ran")
    site.head.run(f"scancel {number}")


@pytest.mark.long
def test_a_slurmd_that_a_take_back_switched_off_stays_off_and_commands_still_work(site):
    site.node.run("touch /var/lib/agent/slurm/slurmd-off; systemctl disable --now slurmd")
    site.node.run("rm -f /run/slurm/conf")
    assert site.converge([site.node])[1] == {"munge": "active"}
    assert site.node.run("pgrep -x slurmd", check=False).stdout == ""
    assert site.node.run("runuser -u admin -- sinfo -h -o %P").stdout == "batch*\n"
    site.node.run("rm /var/lib/agent/slurm/slurmd-off")
    site.node.run("rm /dev/nvidia3")
    report = site.call(site.node, "converge")
    assert "without /dev/nvidia3" in report["error"] and report["units"]["slurmd"] == "inactive"
    site.node.run("mknod /dev/nvidia3 c 195 3")
    site.converge([site.node])


@pytest.mark.long
def test_leaving_keeps_the_accounts_and_a_slurm_of_the_site_is_then_refused(site):
    site.lend()
    number = site.submit("true")
    recorded = f"sacct -a -n -X -P -j {number} -o State"
    until(lambda: site.head.run(recorded).stdout == "COMPLETED\n", "the job's record")
    for host in (site.node, site.head):
        report = site.call(host, "leave")
        assert report["error"] is None and set(report["units"].values()) == {"inactive"}
        assert not enabled(host)
        assert not host.run("grep -rls '^# llmgw' /etc /usr/local /var/spool", check=False).stdout
    assert site.node.run("sha256sum /etc/munge/munge.key").stdout == site.package_key

    for path in ("/etc/munge/munge.key", "/etc/slurm/slurm.conf"):
        site.head.write(path, "the site's own, and long enough for a key\n", 0o600)
        error = site.call(site.head, "converge")["error"]
        assert path in error and "--existing" in error
        assert site.call(site.head, "converge", existing=True)["error"] is None
        assert site.call(site.head, "leave")["error"] is None
        assert site.head.read(path).startswith("the site's own")
        assert not enabled(site.head)
        site.head.run(f"rm {path}")

    site.converge([site.node])
    until(lambda: site.state("gpu-1") == "drained llmgw: not lent", "the node to enter drained again")
    assert site.head.run(recorded).stdout == "COMPLETED\n"
