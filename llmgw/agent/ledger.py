"""The node's own record of who has its GPUs. It has the last word: engines start only through it."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from llmgw.proto.reports import Part
from llmgw.proto.slurm_node import DesiredState
from llmgw.util import spares
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.files import locked, write_atomic

LEDGER_FILE = "ledger.json"
REMEMBERED = 5000
"""Stopped replicas. A late start is at most minutes behind its stop, never thousands of stops."""
REMEMBERED_WHEN_FULL = 200
"""Once the ledger has outgrown the space that was set aside for it on a full disk."""


def already_stopped(replica: str) -> Refused:
    return Refused(f"replica {replica} was stopped here, so it is not started again")


class Entry(Part):
    """Records what one replica holds on this node."""

    model: str
    gpus: dict[str, int] = Field(default_factory=dict)
    """Index by UUID. The UUID is what is owned, since indexes can change at a reboot."""
    foreign_memory: dict[str, int] = Field(default_factory=dict)
    """What other programs held of each at the claim. A stop does not wait for that to be freed."""
    port: int | None = None
    """Of the rendezvous, on rank 0."""


class Lease(BaseModel):
    """Records whether Slurm has the node, and whether its jobs may start."""

    admits: bool = False
    """Jobs pass the gate. It is shut before the last look for jobs, while Slurm still has the node."""
    has_node: bool = False
    cleared: bool = False
    """llmgw has had the node since it was seen drained and empty, so any job on it has slipped through."""
    posture: DesiredState = DesiredState(want="ours", number=-1)


class LedgerState(BaseModel):
    """The content of the ledger's file: Slurm's lease, the replicas, and the recent stops."""

    # The gate is a shell script. It expects `slurm.admits` to come first, and a mapping last.
    slurm: Lease = Field(default_factory=Lease)
    replicas: dict[str, Entry] = Field(default_factory=dict)
    stopped: dict[str, float] = Field(default_factory=dict)
    """From the moment of the stop's arrival. A replica that is also in `replicas` has yet to end."""

    def held_gpus(self) -> dict[str, int]:
        """The index of each GPU that a replica has, by its UUID."""
        return {uuid: index for entry in self.replicas.values() for uuid, index in entry.gpus.items()}


def _forget_old_stops(state: LedgerState, kept: int) -> None:
    for name in list(state.stopped)[:-kept]:
        if name not in state.replicas:
            del state.stopped[name]


class Ledger:
    """Gives out this node's GPUs to replicas or to Slurm, and records each change in one locked file."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / LEDGER_FILE
        self._lock = folder / "ledger.lock"

    def reserve_space(self) -> None:
        """Lets stops and handovers be recorded while the disk is full."""
        with suppress(OSError):
            self._lock.touch(0o600)
        spares.reserve(self._file)

    def read(self) -> LedgerState:
        try:
            # Twice, because on a full disk the file that a slow reader has open is soon written over.
            with suppress(ValidationError):
                return LedgerState.model_validate_json(self._file.read_bytes())
            return LedgerState.model_validate_json(self._file.read_bytes())
        except FileNotFoundError:
            return LedgerState()
        except ValidationError:
            # Read as empty, it would hand out GPUs that are in use.
            raise Unavailable(
                f"{self._file} is damaged; stop this node's engines, then delete the file"
            ) from None

    @contextmanager
    def _editing(self) -> Iterator[LedgerState]:
        with locked(self._lock):
            state = self.read()
            before = state.model_dump_json()
            yield state
            if state.model_dump_json() != before:
                self._write(state)

    def _write(self, state: LedgerState) -> None:
        try:
            write_atomic(self._file, state.model_dump_json())
        except OSError as error:
            if not spares.is_full(error):
                raise
            _forget_old_stops(state, REMEMBERED_WHEN_FULL)
            write_atomic(self._file, state.model_dump_json())

    def claim(self, replica: str, entry: Entry, memory_of: Mapping[str, int | None]) -> None:
        """Gives `replica` its GPUs, or refuses. `memory_of` has each GPU's size, by UUID."""
        with self._editing() as state:
            if replica in state.stopped:
                raise already_stopped(replica)
            if replica in state.replicas:
                return
            if state.slurm.has_node:
                raise Refused("Slurm has this node; `llmgw ctl slurm reclaim` takes it back")
            for uuid, index in entry.gpus.items():
                users = {name: other for name, other in state.replicas.items() if uuid in other.gpus}
                shares = [user.gpu_memory for user in (entry, *users.values())]
                if users and (None in shares or sum(share or 0 for share in shares) > (memory_of[uuid] or 0)):
                    raise Refused(f"GPU {index} has no room: it belongs to {', '.join(sorted(users))}")
            state.replicas[replica] = entry

    def port_of(self, replica: str, choose: Callable[[Collection[int | None]], int]) -> int:
        """The same one every time. `choose` is given those of the other replicas."""
        with self._editing() as state:
            if (entry := state.replicas.get(replica)) is None:
                raise already_stopped(replica)
            port = entry.port or choose({other.port for other in state.replicas.values()})
            state.replicas[replica] = entry.model_copy(update={"port": port})
            return port

    def mark_stopped(self, replica: str) -> None:
        """Also for a replica that was never started, whose start may be on its way."""
        with self._editing() as state:
            state.stopped.setdefault(replica, time.time())
            _forget_old_stops(state, REMEMBERED)

    def release(self, replica: str) -> None:
        with self._editing() as state:
            state.replicas.pop(replica, None)

    def expect(self, desired: DesiredState) -> None:
        """Ignores one that is older than the ledger's. The changes below do nothing for any but the newest."""
        with self._editing() as state:
            if desired.number >= state.slurm.posture.number:
                state.slurm.posture = desired

    def give_to_slurm(self, desired: DesiredState) -> int:
        """Returns how many replicas keep it from doing so."""
        with self._editing() as state:
            if state.slurm.posture == desired and not state.replicas:
                admits = desired.want == "open" or state.slurm.admits
                state.slurm = Lease(admits=admits, has_node=True, posture=desired)
            return len(state.replicas)

    def shut_gate(self, desired: DesiredState) -> None:
        with self._editing() as state:
            if state.slurm.posture == desired and desired.want != "open":
                state.slurm.admits = False

    def take_from_slurm(self, desired: DesiredState, *, cleared: bool = True) -> bool:
        """The caller has seen that no job is left and that none can start."""
        with self._editing() as state:
            if state.slurm.posture != desired or (state.slurm.has_node and desired.want != "ours"):
                return False
            state.slurm = Lease(cleared=cleared, posture=desired)
            return True
