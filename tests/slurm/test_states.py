import pytest

from llmgw.slurm import states


def shown(state, reason=None, cpus=0, started="2026-01-05T08:00:02"):
    lines = [
        "NodeName=n1 Arch=x86_64 CoresPerSocket=1",
        f"   CPUAlloc={cpus} CPUEfctv=4 CPUTot=4 CPULoad=0.10",
        f"   State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A",
        f"   BootTime=2026-01-05T08:00:00 SlurmdStartTime={started}",
        *([f"   Reason={reason} [root@2026-01-05T09:00:00]"] if reason else []),
        "   Comment=State=IDLE Reason=llmgw: no",
    ]
    return states.parse_node("\n".join(lines) + "\n")


@pytest.mark.parametrize(
    ("state", "reason", "cause"),
    [
        ("IDLE", None, None),
        ("MIXED+RESERVED", None, None),
        ("IDLE+DRAIN", "llmgw: not lent", "llmgw"),
        ("DOWN+DRAIN+NOT_RESPONDING", "llmgw: not lent", "llmgw"),
        ("DOWN+DRAIN+REBOOT_ISSUED", "llmgw: not lent : reboot issued", "other"),
        ("DOWN", "Node unexpectedly rebooted", "outage"),
        ("DOWN*", "Not responding", "outage"),
        ("IDLE+DRAIN", "Not responding", "other"),
        ("IDLE+DRAIN", "Prolog error", "prolog"),
        ("IDLE+FAIL", "ask llmgw: [why] State=IDLE", "other"),
        ("DOWN", "bad fan", "other"),
        ("DOWN+DRAIN", "Prolog error : Not responding", "prolog"),
        ("IDLE+DRAIN", "Prolog error : Not responding : reboot issued", "prolog"),
        ("DOWN", "Not responding : Not responding", "outage"),
        ("DOWN", "Node unexpectedly rebooted : Not responding", "outage"),
        ("IDLE+DRAIN", "llmgw: not lent : Not responding : reboot issued : reboot timed out", "llmgw"),
        ("IDLE+DRAIN", "llmgw: not lent : Low RealMemory (reported:9 < 100.00% of configured:10)", "llmgw"),
        ("IDLE+DRAIN", "llmgw: not lent : gres/gpu count reported lower than configured (1 < 2)", "llmgw"),
        ("DOWN+DRAIN", "llmgw: not lent : reboot issued : reboot complete", "other"),
        ("IDLE+DRAIN", "llmgw: not lent : Low CPUs : bad fan", "other"),
        ("IDLE+DRAIN", "Prolog error : Not responding to pings, ask Ana", "other"),
        ("DOWN", "bad fan : Not responding", "other"),
    ],
)
def test_who_took_a_node_out_of_service_is_told_from_its_state_and_reason(state, reason, cause):
    node = shown(state, reason)
    assert (node.out_because, node.reason) == (cause, reason or "")


def test_a_node_responds_only_once_registered_and_unflagged():
    assert shown("IDLE").responds
    silent = [shown("IDLE*"), shown("IDLE+NOT_RESPONDING"), shown("UNKNOWN"), shown("IDLE", started="None")]
    assert not any(node.responds for node in silent)


def test_a_completing_job_keeps_a_node_busy_and_stays_out_of_its_report():
    node = shown("IDLE+COMPLETING+DRAIN+NOT_RESPONDING")
    assert node.busy
    assert not shown("IDLE+DRAIN").busy
    assert (node.shown(silent=False), node.shown(silent=True)) == ("IDLE+DRAIN", "IDLE+DRAIN+NOT_RESPONDING")


@pytest.mark.parametrize("parse", [states.parse_node, states.parse_jobs])
def test_a_strange_answer_is_never_read_as_an_idle_node(parse):
    with pytest.raises(ValueError):
        parse("something else\n")


def test_the_spool_directory_has_its_names_filled_in():
    assert states.parse_spool("A = 1\nSlurmdSpoolDir          = /s/%h/%n\n", "n1", "box") == "/s/box/n1"


def test_only_the_nodes_own_reservations_are_found():
    names = ["llmgw-n-5", "llmgw-n-1-5", "repairs", "llmgw-nn-5"]
    text = "".join(f"ReservationName={name} StartTime=x\n   Nodes=n\n\n" for name in names)
    assert states.own_reservations(text, "n") == {"llmgw-n-5"}
