"""What a node makes of each kind of fault, over restarts and boots."""

import threading
from dataclasses import replace

import pytest

from llmgw.agent.gpu_release import in_use, out_of_use, still_held
from llmgw.agent.ledger import Entry, LedgerState
from llmgw.agent.maintenance.reset import reset_sick_gpus
from llmgw.host import machine, symptoms
from llmgw.host.gpu_watch import GpuWatch
from llmgw.host.nvidia_xml import parse
from llmgw.proto.agent_config import AgentConfig
from llmgw.util.errors import Refused
from tests.support.nvidia import KernelLog, NvidiaSmi, gpus, report, xid
from tests.support.waiting import until

FIRST, SECOND = gpus(2)
SAYS_NO_RECOVERY_ACTION = "550.54.15"


class Node:
    def __init__(self, folder):
        self.smi = NvidiaSmi(folder / "smi", [FIRST, SECOND], SAYS_NO_RECOVERY_ACTION)
        self.log, self.watch = KernelLog(folder / "kmsg"), None
        self.config = AgentConfig(
            node="n1",
            servers=["127.0.0.1"],
            data_dir=folder,
            nvidia_smi=self.smi.path,
            kernel_log=self.log.path,
        )
        self.restart()

    def restart(self, *, poll=True):
        if self.watch:
            self.watch.stop()
        self.watch = GpuWatch(self.config, list, 60)
        self.watch.read_kernel_log()
        if poll:
            self.watch.poll()

    def logs(self, text, **more):
        self.log.write(text, **more)
        self.watch.read_kernel_log()

    def shows(self, *cards, driver=None):
        self.smi.driver = driver or self.smi.driver
        self.smi.show(list(cards))
        self.watch.poll()

    @property
    def response(self):
        """Each GPU's remedy, and whether the whole node takes nothing new."""
        state = self.watch.state
        assert [bool(gpu.unusable) for gpu in state.gpus] == [bool(gpu.fault) for gpu in state.gpus]
        return [gpu.fault and gpu.fault.remedy for gpu in state.gpus], bool(state.problems)


HEALTHY = [None, None], False
NEEDS_RESET = [None, "reset"], False


@pytest.fixture
def node(tmp_path):
    made = Node(tmp_path)
    yield made
    made.watch.stop()


@pytest.mark.parametrize(
    ("code", "response"), [(31, HEALTHY), (119, NEEDS_RESET), (79, ([None, "reboot"], True))]
)
def test_an_xid_counts_at_once_and_over_a_restart(node, code, response):
    node.logs(xid(SECOND, code))
    assert node.response == response
    node.log.path.write_text("")
    node.restart()
    assert node.response == response
    assert node.watch.state.gpus[1].harmless_xids == ([31] if code == 31 else [])


@pytest.mark.parametrize(
    ("driver", "fields", "response"),
    [
        ("418.87.01", {"remap_pending": True}, NEEDS_RESET),
        ("535.104.05", {"remap_pending": True}, NEEDS_RESET),
        ("535.104.05", {"remap_failure": True, "remap_pending": True}, ([None, "replace"], False)),
        ("580.95.05", {"ecc_aggregate": 1}, NEEDS_RESET),
        ("580.95.05", {"recovery_action": "Drain and Reset"}, NEEDS_RESET),
        ("580.95.05", {"recovery_action": "Reboot"}, ([None, "reboot"], True)),
        ("580.95.05", {"recovery_action": "N/A"}, HEALTHY),
        ("580.95.05", {"fabric_state": "Completed", "fabric_status": "Unknown Error"}, NEEDS_RESET),
        ("580.95.05", {"fabric_state": "In Progress"}, ([None, None], True)),
    ],
)
def test_what_nvidia_smi_shows_has_its_response(node, driver, fields, response):
    node.shows(
        replace(FIRST, fabric_state="Completed", fabric_status="Success"),
        replace(SECOND, **fields),
        driver=driver,
    )
    assert node.response == response


def test_a_programs_line_and_another_devices_xid_change_nothing(node):
    node.logs(xid(SECOND, 79), facility=1)
    node.logs(xid(replace(SECOND, bus="00000001:11:00.0"), 79))
    assert node.response == HEALTHY


def test_an_xid_does_not_wait_for_an_nvidia_smi_that_hangs(node):
    node.smi.hang()
    told = threading.Event()
    node.watch.on_change = told.set
    (polling := threading.Thread(target=node.watch.poll)).start()
    until(lambda: node.smi.hung_pids)
    node.logs(xid(SECOND, 119))
    assert (node.response, told.is_set(), polling.is_alive()) == (NEEDS_RESET, True, True)
    node.watch.stop()
    polling.join()


def test_faults_stand_and_are_found_while_nvidia_smi_fails(node):
    node.shows(replace(FIRST, remap_failure=True), SECOND)
    node.smi.fail("Unable to determine the device handle for GPU1: Unknown Error", 255)
    node.restart()
    node.logs(xid(SECOND, 79))
    assert node.response == (["replace", "reboot"], True)


@pytest.mark.parametrize(
    ("driver", "response"), [(SAYS_NO_RECOVERY_ACTION, NEEDS_RESET), ("580.95.05", HEALTHY)]
)
def test_an_xid_from_before_the_agent_counts_unless_the_driver_says_that_nothing_is_needed(
    node, driver, response
):
    node.shows(FIRST, SECOND, driver=driver)
    node.log.write(xid(SECOND, 119))
    node.restart()
    assert node.response == response


def test_a_reset_by_hand_is_noticed_where_the_driver_had_asked_for_it(node):
    node.logs(xid(SECOND, 119))
    node.shows(FIRST, SECOND, driver="580.95.05")
    assert node.response == NEEDS_RESET
    node.shows(FIRST, replace(SECOND, recovery_action="Reset"))
    node.shows(FIRST, SECOND)
    assert node.response == HEALTHY
    node.logs(xid(SECOND, 119))
    node.logs(xid(SECOND, 154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"))
    assert node.response == HEALTHY


def test_a_new_boot_forgets_xids_and_counts_records_from_its_own_first(node, monkeypatch):
    node.logs(xid(SECOND, 79))
    monkeypatch.setattr(machine, "boot_id", lambda: "another")
    node.log.path.unlink()
    node.log = KernelLog(node.log.path)
    node.restart()
    assert node.response == HEALTHY
    node.logs(xid(SECOND, 48))
    assert node.response == NEEDS_RESET


def test_accepted_xids_do_not_come_back_with_a_restart_but_new_ones_do(node):
    node.logs(xid(SECOND, 48))
    node.watch.accept({})
    node.restart()
    assert node.response == HEALTHY
    node.logs(xid(SECOND, 48))
    assert node.response == NEEDS_RESET


def test_a_worn_card_stays_out_with_its_evidence_until_its_successor_is_accepted(node):
    node.shows(FIRST, replace(SECOND, remap_failure=True))
    node.watch.accept({})
    node.logs(line := xid(SECOND, 64))
    worn = node.watch.state.gpus[1]
    assert (worn.serial, worn.fault.evidence) == (
        SECOND.serial,
        ["nvidia-smi: remapped_row_failure is Yes", line],
    )
    node.shows(FIRST)
    assert node.response == ([None, "replace"], True)
    node.shows(FIRST, spare := gpus(2, machine=9)[1])
    assert node.watch.state.gpus[1].fault.remedy == "accept"
    node.watch.accept({})
    assert (node.response, node.watch.state.gpus[1].uuid) == (HEALTHY, spare.uuid)


def test_nothing_is_accepted_while_nvidia_smi_fails(node):
    node.logs(xid(SECOND, 48))
    node.smi.fail()
    with pytest.raises(Refused, match="nothing to accept"):
        node.watch.accept({})
    assert node.response[0] == [None, "reset"]


def test_a_reset_ends_the_fault_only_if_the_driver_carries_it_out(node):
    node.logs(xid(SECOND, 48))
    node.shows(FIRST, replace(SECOND, remap_pending=True, ecc_volatile=1, ecc_aggregate=1))
    assert "In use by another client" in node.watch.reset([SECOND.uuid])
    assert node.response == NEEDS_RESET
    node.smi.after_a_reset([FIRST, replace(SECOND, ecc_aggregate=1)])
    assert node.watch.reset([SECOND.uuid]) is None
    assert (node.response, node.smi.resets) == (HEALTHY, [SECOND.uuid] * 2)


def test_a_repair_resets_only_the_sick_gpu_and_only_once(node):
    node.logs(xid(SECOND, 119))
    node.smi.after_a_reset([FIRST, SECOND])
    assert [reset_sick_gpus(node.watch) for _ in range(2)] == ["", ""]
    assert (node.response, node.smi.resets) == (HEALTHY, [SECOND.uuid])


@pytest.mark.parametrize(
    ("code", "can_reset", "why"),
    [(79, True, "needs a reboot"), (48, False, "In use"), (48, True, "a pending repair")],
)
def test_a_repair_asks_for_a_reboot_where_a_reset_is_not_enough_and_that_ends_the_fault(
    node, monkeypatch, code, can_reset, why
):
    node.logs(xid(SECOND, code))
    node.shows(*(sick := [FIRST, replace(SECOND, remap_pending=True, ecc_volatile=1, ecc_aggregate=1)]))
    if can_reset:
        node.smi.after_a_reset(sick)
    assert why in reset_sick_gpus(node.watch)
    assert (len(node.smi.resets), bool(node.response[0][1])) == (code != 79, True)
    monkeypatch.setattr(machine, "boot_id", lambda: "another")
    node.log.path.write_text("")
    node.smi.show([FIRST, replace(SECOND, ecc_aggregate=1)])
    node.restart()
    assert node.response == HEALTHY


def test_no_stop_or_drain_waits_for_the_memory_of_a_sick_gpu(node):
    book = LedgerState(replicas={"r": Entry(model="chat", gpus={SECOND.uuid: 1})})
    reading = parse(report([FIRST, replace(SECOND, unlisted_memory=70000)]))
    assert still_held("r", book, reading) and in_use(reading)
    node.logs(xid(SECOND, 119))
    written_off = out_of_use(node.watch.state.gpus)
    assert (still_held("r", book, reading, written_off), in_use(reading, written_off)) == (None, [])
    node.logs(xid(SECOND, 79))
    assert out_of_use(node.watch.state.gpus) == {FIRST.uuid, SECOND.uuid}


LEAVE = "x</process_name></process_info></processes>\n"
ENTER = "<processes><process_info><process_name>y"
REBOOT = "<gpu_recovery_action>Reboot</gpu_recovery_action>"


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        (f"{LEAVE}{REBOOT}{ENTER}", False),
        (f"{LEAVE}</gpu><gp\x01u id='0'><uuid>GPU-ghost</uuid>{REBOOT}{ENTER}", False),
        ("x</process_name><!-- <supported_clocks></nvidia_smi_log>", False),
        (f'{LEAVE}</gpu>\n<gpu id="0"><uuid>GPU-ghost</uuid>{REBOOT}{ENTER}', True),
    ],
)
def test_the_name_of_a_process_forges_no_fault_and_no_gpu(node, name, refused):
    node.shows(replace(FIRST, processes={7: 300}, process_name=name), SECOND)
    assert node.response == ([None, None], refused)
    assert ("name of a process" in str(node.watch.state.problems)) == refused
    node.shows(FIRST, SECOND)
    assert node.response == HEALTHY


@pytest.mark.parametrize(("answers", "remedies"), [(True, ["reset", None]), (False, ["reset", "reset"])])
def test_an_xid_from_before_the_agent_waits_for_the_first_poll_and_a_live_one_does_not(
    node, answers, remedies
):
    node.shows(FIRST, SECOND, driver="580.95.05")
    for card in (FIRST, SECOND):
        node.log.write(xid(card, 119))
    for _ in range(2):
        node.restart(poll=False)
        assert node.response[0] == [None, None]
    node.logs(xid(FIRST, 119))
    assert node.response[0] == ["reset", None]
    if not answers:
        node.smi.fail()
    node.watch.poll()
    assert node.response[0] == remedies


@pytest.mark.parametrize(
    ("sick", "unknown", "remedy"),
    [
        ({"remap_failure": True}, {"remap_failure": "Unknown Error"}, "replace"),
        (
            {"remap_failure": True},
            {"remap_failure": "GPU requires reset", "recovery_action": "Reset"},
            "replace",
        ),
        ({"remap_pending": True}, {"remap_pending": "N/A"}, "reset"),
        ({"ecc_aggregate": 1}, {"ecc_aggregate": None, "ecc_volatile": None}, "reset"),
        ({"recovery_action": "Reboot"}, {"recovery_action": "Unknown Error"}, "reboot"),
        ({"fabric_state": "Completed", "fabric_status": "Timeout"}, {}, "reset"),
    ],
)
def test_a_value_that_cannot_be_read_ends_no_fault(node, sick, unknown, remedy):
    joined = replace(FIRST, fabric_state="Completed")
    node.shows(joined, replace(SECOND, **sick), driver="580.95.05")
    node.shows(joined, replace(SECOND, **unknown))
    node.restart()
    assert node.response[0] == [None, remedy]
    node.shows(joined, replace(SECOND, fabric_state="Completed"))
    assert node.response == HEALTHY


@pytest.mark.parametrize("smi_fails", [False, True])
def test_a_reboot_mends_a_gpu_that_fell_off_the_bus_after_an_ecc_error(node, monkeypatch, smi_fails):
    node.shows(FIRST, replace(SECOND, ecc_volatile=1, ecc_aggregate=1))
    node.logs(xid(SECOND, 79))
    node.smi.fail() if smi_fails else node.smi.show([FIRST])
    assert "needs a reboot" in reset_sick_gpus(node.watch)
    monkeypatch.setattr(machine, "boot_id", lambda: "another")
    node.log.path.write_text("")
    node.smi.show([FIRST, replace(SECOND, ecc_aggregate=2)])
    node.restart()
    assert node.response == HEALTHY
    node.shows(FIRST, replace(SECOND, ecc_aggregate=3))
    assert node.response == NEEDS_RESET


@pytest.mark.parametrize(("codes", "response"), [([64], NEEDS_RESET), ([], HEALTHY)])
def test_the_end_of_a_drain_of_p2p_traffic_ends_no_other_fault(node, codes, response):
    for code in codes:
        node.logs(xid(SECOND, code))
    node.logs(xid(SECOND, 154, "GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)"))
    node.shows(FIRST, replace(SECOND, recovery_action="Drain P2P"), driver="580.95.05")
    assert node.response == NEEDS_RESET
    node.logs(xid(SECOND, 154, "GPU recovery action changed from 0x3 (Drain P2P) to 0x0 (None)"))
    node.shows(FIRST, SECOND)
    assert node.response == response


JOINED = [replace(card, fabric_state="Completed") for card in (FIRST, SECOND)]
JOINING = [replace(card, fabric_state="In Progress") for card in (FIRST, SECOND)]


def test_a_gpu_that_stays_out_of_the_fabric_alone_is_repaired_alone(node, monkeypatch):
    monkeypatch.setattr(symptoms, "JOIN_PATIENCE", 0)
    node.shows(*JOINING)
    assert node.response == ([None, None], True)
    node.shows(JOINED[0], JOINING[1])
    assert node.response == NEEDS_RESET
    node.smi.after_a_reset([JOINED[0], JOINING[1]])
    assert "has not joined" in reset_sick_gpus(node.watch)
    node.smi.after_a_reset(JOINED)
    assert (reset_sick_gpus(node.watch), node.response) == ("", HEALTHY)


def test_a_reset_waits_for_its_gpu_to_join_the_fabric_again(node):
    node.logs(xid(SECOND, 119))
    node.smi.after_a_reset([JOINED[0], JOINING[1]])
    node.watch.on_change = lambda: node.watch.state.problems and node.smi.show(JOINED)
    assert (reset_sick_gpus(node.watch), node.response) == ("", HEALTHY)
