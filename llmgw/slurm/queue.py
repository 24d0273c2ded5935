"""Sums up one look at Slurm as a `Queue`."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from llmgw.proto.slurm_queue import MOST_KINDS, MOST_NODES, MOST_RUNNING, Queue, Running, SlurmNode, Waiting
from llmgw.slurm import listings, site_lines, syntax
from llmgw.slurm.listings import Asks, Config, JobRow, NodeRow, Reservation

MOST_BYTES = 8 * 2**20
MOST_FORMS = 10 * MOST_KINDS
"""Differently worded requests that are read at a look. Many may be of one kind, or for other partitions."""
PASSED_OVER_AFTER = 75.0
"""Seconds in which backfill has looked at a job twice, at its default pace."""

# While nodes are drained, nearly every job has one of the last two, whether or not it would fit them.
_FOR_NODES = ("Resources", "Priority", "None", "ReqNodeNotAvail", "Nodes required")
_STARTS_JOBS = ("up", "drain")
"""A partition that drains takes no new job, and runs those that it has."""
_Key = tuple[tuple[tuple[str, str], ...], bool]
"""What each component of a job asks for and excludes, and whether the job was passed over."""


def may_wait_for_nodes(job: JobRow, now: float) -> bool:
    """A new job can seem to, until the scheduler has looked at it."""
    if job.state != "PENDING" or job.priority == "0":
        return False
    if job.eligible.isdecimal() and int(job.eligible) > now:
        return False
    return job.dependency in syntax.NOTHING and job.reason.replace("_", " ").startswith(_FOR_NODES)


@dataclass
class Look:
    """What Slurm's commands said at one time."""

    now: float
    jobs: list[JobRow]
    nodes: list[NodeRow]
    config: Config
    reservations: list[Reservation]
    exclusions: Mapping[str, str]
    waited: Mapping[str, float]
    """The seconds for each job that has waited for nodes at this look and at the one before."""
    own: Collection[str] | None
    """llmgw's nodes. None means all."""

    def queue(self) -> Queue:
        """Raises `ValueError`, but not for anything that one waiting job asks."""
        running = [found for job in self.jobs if (found := self._running(job))]
        if len(running) > MOST_RUNNING:
            return Queue(error=f"more than {MOST_RUNNING:,} jobs run on llmgw's nodes, which is its limit")
        queue = Queue(
            pending=sum(syntax.array(job.tasks)[0] for job in self.jobs if _counts_as_pending(job)),
            running=sorted(running, key=lambda job: job.id),
            nodes=self._nodes,
            kill_wait=self.config.kill_wait,
        )
        if (left := MOST_BYTES - len(queue.model_dump_json())) < 0:
            return Queue(
                error=f"its nodes and running jobs take more than the {MOST_BYTES >> 20} MiB of a report"
            )
        waiting = []
        for kind in self._waiting():
            if (left := left - len(kind.model_dump_json()) - 1) < 0:
                break
            waiting.append(kind)
        return queue.model_copy(update={"waiting": waiting})

    @cached_property
    def _nodes(self) -> dict[str, SlurmNode]:
        rows: dict[str, list[NodeRow]] = defaultdict(list)
        for row in self.nodes:
            rows[row.name].append(row)
        nodes = {name: self._node(rows[name]) for name in sorted(rows)}
        own = [name for name, node in nodes.items() if not node.foreign]
        # Left out, the site's busy nodes do not make a new report of each job that starts there.
        with_room = [
            name
            for name, node in nodes.items()
            if node.foreign and node.usable and node.cpus_in_use < (node.cpus or 0) and self.waited
        ]
        return {name: nodes[name] for name in [*own, *with_room][:MOST_NODES]}

    def _node(self, rows: list[NodeRow]) -> SlurmNode:
        row = rows[0]
        state, foreign = listings.state_of(row), self.own is not None and row.name not in self.own
        if foreign:
            usable = state.out_because is None and state.responds and "PLANNED" not in state.flags
        else:
            usable = state.out_because in (None, "llmgw", "outage") and "INVALID_REG" not in state.flags
        in_use, _, _, cpus = map(int, row.cpus.split("/"))
        return SlurmNode(
            gpus=syntax.gpus(row.gpus),
            gpus_in_use=syntax.gpus(row.gpus_in_use),
            usable=usable,
            cpus=cpus,
            cpus_in_use=in_use,
            memory_mib=syntax.mib(row.memory),
            memory_mib_in_use=syntax.mib(row.memory_in_use) if self.config.counts_memory else 0,
            partitions=sorted(each.partition for each in rows if each.partition_state in _STARTS_JOBS),
            features=syntax.words(row.features),
            reservations=[each.name for each in self.reservations if row.name in each.nodes],
            foreign=foreign,
        )

    def _running(self, job: JobRow) -> Running | None:
        """A job that is completing has nothing more to lose."""
        if job.state in ("PENDING", "COMPLETING") or not job.started.isdecimal():
            return None
        nodes = syntax.hosts(job.nodes)
        if not any(self.own is None or name in self.own for name in nodes):
            return None
        gpus = 0
        with suppress(ValueError):
            asks = listings.asks(job.asks)
            # Slurm lists a job's GPUs among its totals only where it accounts for them.
            gpus = syntax.gpus(asks.totals).get("") or self._request(asks, "").gpus
        return Running(
            id=job.name,
            nodes=nodes,
            gpus=gpus,
            started_at=int(job.started),
            ends_by=int(job.ends) if job.ends.isdecimal() and "UNLIMITED" not in job.asks else None,
            can_requeue="0" not in (job.batch, job.requeue),
            user=job.user[:256],
        )

    def _waiting(self) -> Iterator[Waiting]:
        """Jobs that ask for the same things take the place of the first of them."""
        counts: Counter[_Key] = Counter()
        firsts: dict[_Key, str] = {}
        for components, count in self._startable():
            first = components[0]
            overdue = self.own is not None and self.waited[first.number] > PASSED_OVER_AFTER
            key = tuple((each.asks, self.exclusions.get(each.number, "")) for each in components), overdue
            counts[key] += count
            firsts.setdefault(key, first.array if first.tasks not in syntax.NOTHING else first.number)
        partitions = {name for node in self._nodes.values() if not node.foreign for name in node.partitions}
        kinds: dict[str, Waiting] = {}
        for key, count in islice(counts.items(), MOST_FORMS):
            with suppress(ValueError):
                parts = [self._request(listings.asks(asks), excluded) for asks, excluded in key[0]]
                if all(partitions.isdisjoint(part.partitions) for part in parts):
                    continue
                kind = Waiting(**dict(parts[0]) | {"parts": parts[1:], "passed_over": key[1]})
                if earlier := kinds.get(same := kind.model_dump_json()):
                    kinds[same] = earlier.model_copy(update={"count": earlier.count + count})
                elif len(kinds) < MOST_KINDS:
                    kinds[same] = kind.model_copy(update={"count": count, "first": firsts[key]})
        yield from kinds.values()

    def _startable(self) -> Iterator[tuple[list[JobRow], int]]:
        """In the order of priority: each job's components, and how many of its tasks could start."""
        pending = [job for job in self.jobs if job.state == "PENDING"]
        components: dict[str, list[JobRow]] = defaultdict(list)
        for job in sorted(pending, key=lambda job: (-int(job.priority), int(job.number))):
            components[job.number if job.leader in (*syntax.NOTHING, "0") else job.leader].append(job)
        started = Counter(job.array for job in self.jobs if job.state not in ("PENDING", "COMPLETING"))
        throttles = {job.array: syntax.array(job.tasks)[1] for job in pending if "%" in job.tasks}
        for rows in components.values():
            if not all(row.number in self.waited for row in rows):
                continue
            job = rows[0]
            count = syntax.array(job.tasks)[0]
            if throttle := throttles.get(job.array):
                count = min(count, throttle - started[job.array])
                started[job.array] += max(count, 0)
            if count > 0:
                yield sorted(rows, key=lambda row: int(row.number)), count

    def _request(self, asks: Asks, excluded: str) -> Waiting:
        totals = dict(each.rpartition("=")[::2] for each in syntax.words(asks.totals))
        estimate = int(asks.nodes.partition("-")[0])
        nodes = min(int(totals.get("node", estimate)), estimate) or 1
        per_node, per_job, per_task, per_socket = forms = [
            syntax.gpus(text)
            for text in (asks.gpus_per_node, asks.gpus_per_job, asks.gpus_per_task, asks.gpus_per_socket)
        ]
        kinds = {kind for form in forms for kind in form}
        sockets, tasks = syntax.number(asks.sockets) or 1, syntax.number(asks.tasks) or nodes
        each_node = max(sum(per_node.values()), sum(per_socket.values()) * sockets)
        in_all = max(sum(per_job.values()), sum(per_task.values()) * tasks)
        gpus = max(in_all, each_node * nodes)
        cpus = max(int(totals.get("cpu", 1)), sum(syntax.gpus(asks.cpus_per_gpu).values()) * gpus)
        # `squeue` does not say whether a job has a most. One that Slurm has raised the least for has none.
        most_nodes = max(syntax.number(asks.most_nodes), estimate, max(gpus, cpus) if estimate > nodes else 0)
        least_memory, memory = syntax.mib(asks.memory), syntax.mib(totals.get("mem", "0"))
        gpus_per_node = each_node or (in_all if most_nodes == 1 else 0)
        # With --mem-per-gpu, the least memory is shown as 0, as it is for a job that wants all of a node's.
        if not least_memory and (per_gpu := sum(syntax.gpus(asks.memory_per_gpu).values())):
            least_memory, memory = per_gpu * (gpus_per_node or 1), per_gpu * gpus
        each_type = {
            kind: max(
                per_node.get(kind, 0),
                per_socket.get(kind, 0) * sockets,
                per_task.get(kind, 0) * (tasks if most_nodes == 1 else 1),
                per_job.get(kind, 0) if most_nodes == 1 else 1,
            )
            for kind in sorted(kinds - {""})
        }
        all_memory = self.config.counts_memory and not least_memory
        if not least_memory or not self.config.counts_memory:
            memory = 0
        named = syntax.words(asks.reservations)
        limit = site_lines.seconds(asks.time_limit)
        ends = math.inf if limit is None else self.now + limit
        return Waiting(
            count=1,
            first="",
            nodes=nodes,
            most_nodes=most_nodes,
            gpus_per_node=gpus_per_node,
            total_gpus=in_all,
            gpus_per_task=sum(per_task.values()) or 1,
            gpu_type=next(iter(each_type), None) if len(kinds) == 1 else None,
            mixed_gpus=each_type if len(kinds) > 1 else {},
            exclusive=asks.shares == "NO" or all_memory or self.config.whole_nodes,
            total_cpus=cpus,
            cpus_per_node=syntax.number(asks.cpus_per_node) or 1,
            total_memory_mib=memory,
            memory_mib_per_node=min(least_memory, memory // nodes),
            partitions=syntax.words(asks.partitions),
            required=syntax.hosts(asks.required),
            excluded=[name for name in syntax.hosts(excluded) if name in self._nodes],
            features=syntax.features(asks.features),
            reservations=[] if any(r.name in named and not r.binds for r in self.reservations) else named,
            kept_out_of=[r.name for r in self.reservations if r.name not in named and r.starts < ends],
        )


def _counts_as_pending(job: JobRow) -> bool:
    """A heterogeneous job counts once."""
    return job.state == "PENDING" and job.leader in (*syntax.NOTHING, "0", job.number)
