"""What a machine checks before it takes up a setup, with Slurm's answers stood in for. tests/hosts has real Slurm."""

import grp
import pwd
from subprocess import CompletedProcess

import pytest

from llmgw.agent.slurm import compute, queued_jobs, site_check, taken_ids, user_files
from llmgw.agent.slurm.hooks import HOOKS
from llmgw.agent.slurm.postponed import Postponed
from llmgw.proto.slurm_node import DesiredUsers, Layout, TakenId, UnixUser
from llmgw.slurm import conf, site_file
from llmgw.util.errors import Refused, Unavailable
from tests.slurm.test_conf import member


def layout(text="", partition="batch"):
    return Layout(
        cluster="c",
        partition=partition,
        controller_hostname="head",
        controller_address="127.0.0.1",
        controller_version="24.11.5",
        members=[member()],
        site=site_file.parse(text, partition) if text else None,
    )


def written(layout):
    return conf.files(layout, HOOKS)["slurm.conf"]


def people(**uids):
    users = [UnixUser(login=login, uid=uid) for login, uid in uids.items()]
    return DesiredUsers(users=users, homes="/home", makes_homes=False)


def test_the_machines_own_users_and_groups_are_reported_by_their_numbers(tmp_path, monkeypatch):
    users = ["root:x:0:0::/:/bin/sh", "ops:x:1000:100::/:/bin/sh", "ana:x:70000:70000:,,,,llmgw:/:/bin/sh"]
    (tmp_path / "passwd").write_text("\n".join(users) + "\n")
    (tmp_path / "group").write_text("docker:x:1001:\nana:x:70000:\n")
    for name in ("shadow", "gshadow"):
        (tmp_path / name).touch()
    monkeypatch.setattr(user_files, "ETC", tmp_path)
    others = [
        TakenId(number=1000, kind="user", name="ops"),
        TakenId(number=1001, kind="group", name="docker"),
    ]
    assert taken_ids.local(people()) == others

    monkeypatch.setattr(pwd, "getpwuid", {1000: pwd.struct_passwd(users[1].split(":"))}.__getitem__)
    monkeypatch.setattr(grp, "getgrgid", {1001: grp.struct_group(("docker", "x", 1001, []))}.__getitem__)
    assert taken_ids.clashes(people(ben=1000, cy=1001, di=1002, ana=70000)) == others
    assert taken_ids.clashes(people(ops=1000)) == []


def test_the_queue_that_outlasted_a_disable_is_checked_too(tmp_path, monkeypatch):
    monkeypatch.setattr(queued_jobs, "_PRESENT", present := tmp_path / "slurm.conf")
    monkeypatch.setattr(queued_jobs, "_jobs", lambda *filters: ["7"] if "--partition=x" in filters else [])
    earlier, new = layout("MaxJobCount=50000\nPartitionName=x Nodes=ALL"), layout(partition="other")
    assert queued_jobs.with_room_for_saved(new, "") is None
    assert queued_jobs.with_room_for_saved(earlier, written(earlier)) is None
    present.write_text(roomy := written(queued_jobs.with_room_for_saved(new, written(earlier))))
    for line in ('PartitionName=x Nodes="" State=DRAIN', 'PartitionName=batch Nodes=""', "MaxJobCount=50000"):
        assert line in roomy
    assert queued_jobs.with_room_for_saved(new, roomy) is None
    with pytest.raises(Refused, match="1 job in the partition x"):
        queued_jobs.check(new)


@pytest.mark.parametrize("answers", [True, False])
def test_ports_and_clocks_are_blamed_only_if_the_controller_does_not_answer(monkeypatch, answers):
    said = "HASH_VAL = Different Ours=0x1 Slurmctld=0x2\n" if answers else ""
    monkeypatch.setattr(compute, "hardware", lambda: None)
    monkeypatch.setattr(compute, "attempt", lambda *_: CompletedProcess([], 0, said))
    monkeypatch.setattr(compute, "_CONTROLLER_SECONDS", 0)
    with pytest.raises(Unavailable) as raised:
        compute._wait_for_controller(layout(), slurmd_works=True)
    assert (isinstance(raised.value, Postponed), "clocks" in str(raised.value)) == (answers, not answers)


def test_an_older_release_tries_the_settings_before_it_is_given_them(monkeypatch):
    refusal = (
        False,
        "scontrol: error: _parse_next_key: Parsing error at unrecognized key: PreemptExemptTime",
    )
    monkeypatch.setattr(site_check, "_parse", lambda layout: refusal if layout.site else (True, ""))
    site_check.require_readable(layout("PreemptExemptTime=5"), "24.11.1")
    with pytest.raises(Refused, match=r"Slurm 23\.02\.7 cannot run here.*key: PreemptExemptTime"):
        site_check.require_readable(layout("PreemptExemptTime=5"), "23.02.7")
