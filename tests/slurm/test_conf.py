import pytest

from llmgw.proto.slurm_node import Gres, Hardware, Layout, Member
from llmgw.slurm import conf
from llmgw.util.errors import BadInput

HOOKS = conf.Hooks("/prolog", "/epilog", "/pyxis.so")


def member(name="a", gpus=(), address="10.0.0.2", **hardware):
    found = {"hostname": "same", "cpus": 8, "memory_mib": 64000, "version": "22.05.8", **hardware}
    cards = [Gres(minor=minor, gpu_class=kind) for minor, kind in gpus]
    return Member(name=name, address=address, hardware=Hardware(**found), gpus=cards)


def files(*members, new=(), **changes):
    fields = {"cluster": "c", "partition": "p", "controller_hostname": "h", "controller_address": "10.0.0.1"}
    return conf.files(Layout(**fields | changes, members=list(members)), HOOKS, new)


def lines(text, start):
    return [line for line in text.splitlines() if line.startswith(start)]


def test_gpus_go_by_device_minor_with_their_class():
    made = files(member(gpus=[(5, "a100"), (0, "h100"), (2, "h100"), (7, None)]))
    assert lines(made["slurm.conf"], "NodeName")[0].endswith(" Gres=gpu:h100:2,gpu:a100:1,gpu:unknown:1")
    assert lines(made["gres.conf"], "NodeName") == [
        "NodeName=a Name=gpu Type=h100 File=/dev/nvidia0",
        "NodeName=a Name=gpu Type=h100 File=/dev/nvidia2",
        "NodeName=a Name=gpu Type=a100 File=/dev/nvidia5",
        "NodeName=a Name=gpu Type=unknown File=/dev/nvidia7",
    ]


def test_gpus_of_no_known_class_have_no_type():
    made = files(member(gpus=[(0, None), (1, "")]))
    assert lines(made["slurm.conf"], "NodeName")[0].endswith(" Gres=gpu:2")
    assert "Type" not in made["gres.conf"]


def test_a_reported_class_stays_one_word():
    assert conf.gpu_types(member(gpus=[(0, "A:1,b\nProlog=/x #")])) == {0: "a_1_b_prolog_x"}


@pytest.mark.parametrize("total", [300, 600, 2000, 16000, 515_000, 2_063_000])
def test_a_node_may_come_back_with_slightly_less_memory(total):
    assert total // 3 < conf.memory_mib(member(memory_mib=total)) <= total * 0.995


def test_jobs_are_confined_only_if_every_member_can():
    able = files(member("a", cgroups=True), member("b", cgroups=True))
    assert "ProctrackType=proctrack/cgroup" in able["slurm.conf"]
    assert "ConstrainDevices=yes" in able["cgroup.conf"]
    mixed = files(member("a", cgroups=True), member("b"))
    assert "cgroup" not in mixed["slurm.conf"] and "Constrain" not in mixed["cgroup.conf"]


def test_only_a_new_node_is_drained():
    old, new = lines(files(member("a"), member("b"), new={"b"})["slurm.conf"], "NodeName")
    assert "State" not in old
    assert new.endswith(' State=DRAIN Reason="llmgw: not lent"')


def test_pyxis_is_loaded_only_when_the_layout_says_so():
    assert lines(files(member(), pyxis=True)["plugstack.conf"], "required") == ["required /pyxis.so"]
    assert files(member())["plugstack.conf"] == conf.HEADER


def test_slurm_conf_changes_with_any_other_file_and_not_with_the_order_of_members():
    assert files(member("a"), member("b")) == files(member("b"), member("a"))
    variants = [
        files(member(gpus=[(0, None)]), pyxis=True),
        *(files(member(gpus=[(n, None)])) for n in (0, 1)),
    ]
    assert len({made["slurm.conf"] for made in variants}) == 3


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("default", {}, "reserves"),
        ("ALL", {}, "reserves"),
        ("a", {"partition": "Default"}, "reserves"),
        ("a", {"cluster": "a.b"}, "database tables"),
        ("a", {"cluster": "x" * 41}, "up to 40"),
        ("a", {"controller_address": "fd00::1"}, "IPv4"),
    ],
)
def test_what_slurm_would_misread_is_refused(name, changes, cause):
    with pytest.raises(BadInput, match=cause):
        files(member(name), **changes)
