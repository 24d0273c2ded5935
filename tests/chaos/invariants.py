"""What must hold. Each function is pure, and yields a sentence of evidence for each breach."""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.chaos.load import WHOLE
from tests.chaos.site import SERVED

COMMANDS = "no acknowledged command is lost"
OPERATIONS = "every operation ends or says what it waits for"
GPUS = "no GPU is given twice"
JOBS = "no job runs beside an engine"
HOLDS = "nothing is placed in a held domain"
OWNERS = "no engine is left without an owner"
REQUESTS = "no request fails while a healthy replica exists"
SIGHT = "losing sight of nodes stops nothing that serves"
UNASKED = "no healthy replica or job is stopped unasked"
ALL = (COMMANDS, OPERATIONS, GPUS, JOBS, HOLDS, OWNERS, REQUESTS, SIGHT, UNASKED)


@dataclass
class Look:
    """The admin API's view. It was asked for after `at`."""

    at: float
    nodes: list[dict] = field(default_factory=list)
    replicas: list[dict] = field(default_factory=list)
    operations: list[dict] = field(default_factory=list)
    models: list[dict] = field(default_factory=list)

    def node(self, name):
        return next(node for node in self.nodes if node["id"] == name)

    def on(self, nodes):
        """Those that hold a reservation there. A failed one may have given it up."""
        found = (r for r in self.replicas if r["state"] != "failed")
        return [r for r in found if any(shard["node"] in nodes for shard in r["shards"])]


@dataclass(frozen=True)
class Closed:
    """Nodes that are held, drained or lent, and the replicas that they had when that was acknowledged."""

    nodes: tuple[str, ...]
    had: frozenset[str]
    since: float


@dataclass(frozen=True)
class Moment:
    at: float
    healthy: frozenset[str]
    harmed: frozenset[str]
    """The replicas that a fault has stopped since the cluster was last whole."""


def _of(model, replicas):
    return sorted(replica for replica in replicas if replica.rpartition("-")[0] == model)


def lost_commands(look, promises):
    """`promises` has, by each command's words, when it was acknowledged and a test of its effect."""
    for words, (at, shows) in promises.items():
        if at < look.at and not shows(look):
            yield f"`{words}` was acknowledged, and the API does not show it"


# A replica's failure is its engine's, which the planner makes good. The rounds of the others judge their own: a stage
# may fail only on a full disk.
MAY_FAIL = ("Replica", "RollNodes", "MaintainNode", "StageWeights")


def silent_operations(look):
    for operation in look.operations:
        if operation["state"] == "running" and not operation["step"].strip():
            yield f"{operation['id']} runs and says nothing"
        if operation["state"] == "failed" and operation["kind"] not in MAY_FAIL:
            yield f"{operation['id']} failed: {operation['step']}"


def _twice(where, claims):
    users = defaultdict(list)
    for gpu, user in claims:
        users[gpu].append(user)
    return (f"{where} gives {gpu} to {' and '.join(names)}" for gpu, names in users.items() if len(names) > 1)


def gpus_on_host(census):
    engines, entries = census.of("engine"), census.ledger["replicas"]
    yield from _twice(census.node, ((gpu, f"{e.replica} (pid {e.pid})") for e in engines for gpu in e.gpus))
    yield from _twice(f"{census.node}'s ledger", ((g, id) for id, e in entries.items() for g in e["gpus"]))
    for engine in engines:
        if engine.replica in entries and set(engine.gpus) != set(entries[engine.replica]["gpus"]):
            yield f"{engine.replica} on {census.node} uses {engine.gpus}, which the ledger did not give it"


def gpus_in_store(look):
    shards = ((r["id"], shard) for r in look.replicas if r["state"] != "failed" for shard in r["shards"])
    return _twice("the store", ((f"GPU {n} of {s['node']}", id) for id, s in shards for n in s["gpus"]))


def jobs_beside_engines(census):
    if census.of("job") and (engines := census.of("engine")):
        yield f"{census.node} runs job {census.of('job')[0].pid} beside {engines[0].replica}"
    if census.ledger["slurm"]["has_node"] and census.ledger["replicas"]:
        yield f"{census.node}'s ledger gives it to Slurm and to {sorted(census.ledger['replicas'])}"


def placed_on_host(census, closed):
    if census.node in closed.nodes and (new := census.replicas - closed.had):
        yield f"{sorted(new)} came to {census.node} after it was closed"


def placed_in_store(look, closed):
    if look.at > closed.since and (new := {r["id"] for r in look.on(closed.nodes)} - closed.had):
        yield f"the store put {sorted(new)} on {closed.nodes} after they were closed"


def left_behind(censuses, nodes):
    """For nodes that an operation has just called empty."""
    for census in censuses:
        if census.node in nodes and census.replicas:
            yield f"{census.node} is said to be empty, and has {sorted(census.replicas)}"


def engines_off_the_ledger(census):
    for engine in census.of("engine"):
        if engine.replica not in census.before and engine.replica not in census.ledger["replicas"]:
            yield f"{census.node} runs {engine.replica} (pid {engine.pid}), which its ledger does not have"


def disagreements(look, censuses):
    """Once the faults are over, the store, the ledgers, the runners and the engines must come to agree."""
    for census in censuses:
        views = {"store": sorted(replica["id"] for replica in look.on([census.node]))}
        views["ledger"] = sorted(census.ledger["replicas"])
        views |= {f"{kind}s": sorted(p.replica for p in census.of(kind)) for kind in ("runner", "engine")}
        if any(view != views["store"] for view in views.values()):
            yield f"on {census.node}: {views}"


def failed_request(answer, moments):
    """`moments` cover the request's life. Only harm to the model's own replicas excuses a failure."""
    told = f"a request for {answer.model}, begun on {answer.replica or 'no replica'},"
    if answer.broken:
        yield f"{told} ended after {answer.text!r} with no error: {answer.broken}"
    elif not WHOLE.startswith(answer.text) or (answer.text != WHOLE and not answer.error):
        yield f"{told} got the wrong text: {answer.text!r}"
    elif answer.error:
        harmed = _of(answer.model, {replica for moment in moments for replica in moment.harmed})
        healthy = [_of(answer.model, moment.healthy) for moment in moments]
        cut = answer.text and not answer.continuable and answer.replica in harmed
        if not cut and not (harmed and not all(healthy)):
            yield (
                f"{told} failed after {answer.ended - answer.began:.1f} s and {answer.text!r}: {answer.error} "
                f"(healthy at its end: {healthy[-1]}; harmed: {harmed})"
            )


def stopped_unseen(before, censuses, harmed):
    """`before` are the engines that served when sight was lost, and that no operation is moving."""
    running = {engine for census in censuses for engine in census.of("engine")}
    stopped = {replica for census in censuses for replica in census.ledger["stopped"]}
    kept = {engine.replica for engine in running} - stopped
    for engine in before:
        # A harmed replica that comes back after its replacement serves makes one too many, and any may go.
        surplus = _of(engine.model, harmed) and len(_of(engine.model, kept)) >= SERVED[engine.model]
        if (
            engine.replica not in harmed
            and not surplus
            and (engine not in running or engine.replica in stopped)
        ):
            yield f"{engine.replica} served when sight was lost, and has been stopped"


def stopped_unasked(protected, censuses, well):
    """`protected` are jobs, and engines that may go only once their model is whole without them.

    `well` are the engines that are ready and not told to stop.
    """
    running = {process for census in censuses for process in census.processes}
    stopped = {replica for census in censuses for replica in census.ledger["stopped"]}
    for process in protected:
        if process in running and process.replica not in stopped:
            continue
        if process.kind == "job":
            yield f"job {process.pid} has been stopped"
        elif sum(each.model == process.model and each != process for each in well) < SERVED[process.model]:
            yield f"{process.replica} was healthy, and has been stopped with nothing in its place"
