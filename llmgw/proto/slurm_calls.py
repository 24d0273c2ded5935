"""The activities of Slurm's workflows, and what they exchange."""

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Ref
from llmgw.proto.maintenance import Signalled, Status
from llmgw.proto.slurm import Phase
from llmgw.proto.slurm_node import DesiredState, Want


class ClusterStatus(Status):
    """What `SlurmCluster` has left to do."""

    behind: dict[str, str]
    """The digest of the setup that each of these machines has yet to meet."""
    needs_files: list[str]
    """The kinds of machine for which enroot and pyxis have yet to be downloaded."""
    files_failed: bool = False
    files_lost: bool = False
    """Some that were downloaded are not in this server's cache."""
    can_turn_off: bool = False
    can_change_key: bool = False
    can_load_pyxis: bool = False
    hardware_applied: bool = False
    """The controller and a node have both taken up that node's changed hardware."""


class HandoverStatus(Status):
    """Where a node's handover stands. The workflow chooses each step by this, and the step checks it again."""

    phase: Phase | None = None
    """None once the node is not one of Slurm's."""
    desired: DesiredState | None = None
    confirmed: bool = True
    """The node has confirmed `desired`."""
    under_way: bool = False
    """By its report, the node has `desired` and has yet to meet it."""
    may_have_jobs: bool = False
    replicas: int = 0
    obstacle: str | None = None
    """Why Slurm may start no job there just now."""
    starves: str | None = None
    """Why the lend would now cost a model too many replicas."""
    until: float | None = None
    window_ended: bool = False
    past_deadline: bool = False
    cancels: bool = True
    """Past the deadline, jobs that cannot be requeued are cancelled."""
    new_hardware: bool = False
    """Slurm's files can now be given the node's changed hardware."""

    @property
    def can_open(self) -> bool:
        wanted = self.phase in ("lending", "lent") and not self.window_ended
        return wanted and self.obstacle is None and self.replicas == 0

    @property
    def is_open(self) -> bool:
        return self.can_open and self._has_asked_for("open") and self.confirmed

    def must_ask_for(self, want: Want) -> bool:
        """Whether the node is due for this desired state, and the store does not have it yet."""
        due = {
            "open": self.can_open,
            "closed": self.obstacle is not None and self.may_have_jobs,
            "ours": self.phase == "reclaiming" and self.may_have_jobs,
        }
        return due[want] and not self._has_asked_for(want)

    def _has_asked_for(self, want: Want) -> bool:
        if self.desired is None or self.desired.want != want:
            return False
        if want == "open":
            return self.desired.until == self.until
        return (self.desired.requeue, self.desired.cancels) == (self.past_deadline, self.cancels)


class DemandStatus(Status):
    """What lending by demand does or waits for."""

    must_act: bool = False
    """The policy has decided something, or has something new to remember."""


class Confirmation(Message):
    """A node's word that it is in the desired state of this number."""

    node: str
    number: int


READ_SLURM: Call[Ref, ClusterStatus] = Call("read_slurm", "Find what is left to set up", ClusterStatus)
RECOVER_FILES: Call[Ref, None] = Call("recover_files", "Find the lost container files, or forget them")
TURN_SLURM_OFF: Call[Ref, None] = Call("turn_slurm_off", "Turn Slurm off, now that every node is back")
CHANGE_MUNGE_KEY: Call[Ref, None] = Call("change_munge_key", "Change the munge key, as a machine has left")
LOAD_PYXIS: Call[Ref, None] = Call("load_pyxis", "Have Slurm load pyxis, now that every machine has it")
CONFIRM_HARDWARE: Call[Ref, None] = Call("confirm_hardware", "Record that Slurm has the changed hardware")
FETCH_CONTAINERS: Call[ClusterStatus, None] = Call("fetch_containers", "Download enroot and pyxis")
GRANT_FILES: Call[Ref, None] = Call("grant_files", "Let the machines fetch the files that they need")
CONVERGE_SLURM: Call[Ref, None] = Call("converge_slurm", "Apply Slurm's settings")

READ_HANDOVER: Call[Ref, HandoverStatus] = Call("read_handover", "Read the node's phase", HandoverStatus)
CALL_OFF_LEND: Call[Ref, None] = Call("call_off_lend", "Call the lend off, to keep a model serving")
OPEN_NODE: Call[Ref, None] = Call("open_node", "Allow Slurm's jobs on the node")
MARK_LENT: Call[Ref, None] = Call("mark_lent", "Record that the node is lent")
CLOSE_NODE: Call[Ref, None] = Call("close_node", "Allow no new jobs on the node")
END_WINDOW: Call[Ref, None] = Call("end_window", "Reclaim the node, as its window has ended")
APPLY_DEADLINE: Call[Ref, None] = Call("apply_deadline", "Have the jobs requeued if a deadline has passed")
MARK_RETURNED: Call[Ref, None] = Call("mark_returned", "Give the node back to llmgw")
TAKE_UP_HARDWARE: Call[Ref, None] = Call("take_up_hardware", "Give Slurm's files the node's hardware")
APPLY_STATE: Call[DesiredState, None] = Call("assume_posture", "Open or close the node to jobs")
RECORD_CONFIRMATION: Call[Confirmation, None] = Call("record_confirmation", "Record the node's confirmation")
HANDLE_HANDOVER_SIGNAL: Call[Signalled, str] = Call("handle_handover_signal", "Run the signal's command", str)

READ_DEMAND: Call[Ref, DemandStatus] = Call("read_demand", "Weigh the queue against the load", DemandStatus)
ACT_ON_DEMAND: Call[Ref, None] = Call("act_on_demand", "Lend nodes, or take them back")

RUN_SCHEDULE: Call[Ref, Status] = Call("run_schedule", "Lend the nodes if the window is open", Status)
