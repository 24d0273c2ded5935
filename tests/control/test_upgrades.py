import time

import pytest

from llmgw import __version__
from llmgw.artifacts import bundle_releases
from llmgw.artifacts.bundle import Bundle
from llmgw.artifacts.cache import Cache
from llmgw.config.server import Timings
from llmgw.control.maintenance import claims as claim_commands
from llmgw.control.restore import waiting
from llmgw.control.slurm import cluster as slurm
from llmgw.control.upgrades import requests, rolling, trials
from llmgw.proto.calls import Outcome
from llmgw.proto.events import EventQuery
from llmgw.proto.files import Blob
from llmgw.proto.reports import Gpu, Health, ShardReport, TrialReport
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_node import ObservedState, SlurmReport
from llmgw.proto.upgrades import CopyResult, Fetch, FetchError, Release, TrialError, UpgradeRequest
from llmgw.server.agent_api.intake import Intake
from llmgw.store import events, nodes, operations, replicas
from llmgw.util.errors import Refused
from tests.support.stored import READY, add_model, add_node, at_once, reconcile, serve_all

NEW = Release(name="new", blob=Blob(name="b", size=1, sha256="5" * 64), unpacked_size=1)


class Fleet:
    """Plays the nodes, and takes single steps of the workflow, on a clock of its own."""

    def __init__(self, db, **racks):
        self.db, self.now = db, time.time()
        for name, rack in racks.items():
            labels = {"llmgw.io/rack": rack} if rack else {}
            add_node(db, name, release="old", upgradable=True, labels=labels, gpus=[Gpu(index=0)])

    def start(self, *names, **more):
        at_once(self.db, requests.prepare_start, "ann", UpgradeRequest(nodes=names, all=not names, **more))
        return self.batches()[0]

    def batches(self):
        return [batch for rack in rolling.racks_left(self.db) for batch in rack.batches]

    def report(self, name, **machine):
        node = nodes.get(self.db, name)
        update = {"machine": node.machine.model_copy(update=machine), "seen_at": self.now}
        nodes.save(self.db, node.model_copy(update=update))

    def trial(self, trial, state, release, **more):
        report = TrialReport(attempt=trial.switch.attempt, old="old", new="new", state=state, **more)
        self.report(trial.node, release=release, trial=report)

    def look(self, after=1.0):
        self.now += after
        return trials.judge(self.db, Timings(), self.now)

    def begin_copies(self, batch):
        for platform in rolling.select(self.db, batch).to_fetch:
            rolling.pin(self.db, Fetch(run=batch.run, platform=platform), NEW)
        return rolling.begin_copies(self.db, batch)

    def restarting(self, batch):
        for node in self.begin_copies(batch):
            assert operations.granted(self.db, node, NEW.blob.sha256)
            rolling.note_copy(self.db, CopyResult(run=batch.run, node=node))
        trials.begin(self.db, batch, self.now)
        trial = self.look()
        assert trial.stage == "restarting"
        return trial

    def watching(self, batch):
        self.trial(self.restarting(batch), "trying", "new")
        trial = self.look()
        assert trial.stage == "watching"
        return trial

    def settle(self, node):
        self.now += Timings().upgrade_settle
        self.report(node)
        return self.look()

    def upgrade_one(self, batch):
        trial = self.settle(self.watching(batch).node)
        assert trial.stage == "sound"
        self.trial(trial, "kept", "new")
        assert self.look() is None

    def status(self):
        return rolling.status(self.db, operations.generation(self.db, "upgrade"))

    def end(self):
        status = self.status()
        assert status.ended, status.words
        outcome = Outcome(id="upgrade", generation=status.generation, step=status.words, failed=status.failed)
        assert rolling.finish(self.db, outcome)
        return status

    def states(self):
        return {node.node: node.state for node in requests.last(self.db).nodes}


def test_batches_go_rack_by_rack_and_stay_the_same_as_nodes_are_done(db):
    wide = {f"w{index}": "r10" for index in range(1, 11)}
    fleet = Fleet(db, loose=None, b="r2", a="r2", **wide)
    fleet.start()
    batches = fleet.batches()
    assert [batch.nodes for batch in batches] == [["a", "b"], list(wide)[:8], ["w9", "w10"], ["loose"]]
    for batch in (batches[0], batches[0], batches[1]):
        fleet.upgrade_one(batch)
    assert [batch.nodes for batch in fleet.batches()] == [list(wide)[1:8], ["w9", "w10"], ["loose"]]
    assert events.find(db, EventQuery(node="b"))[-1].what == "upgraded b from old to new"


def test_only_one_node_is_on_trial_at_a_time(db):
    fleet = Fleet(db, a="r1", b="r1")
    first = fleet.restarting(batch := fleet.start())
    trials.begin(db, batch, fleet.now)
    assert (fleet.look(), fleet.states()) == (first, {"a": "trying", "b": "copied"})


def test_nodes_that_cannot_be_upgraded_are_left_out_with_the_reason_and_refused_by_name(db):
    fleet = Fleet(db, away="r1", own="r1", fresh="r1", plain="r1", returns="r2")
    fleet.report("own", upgradable=False)
    fleet.report("fresh", release="new")
    for name in ("away", "returns"):
        nodes.set_presence(db, name, "lost")
    for name, why in (("away", "it is lost"), ("own", "did not install its agent"), ("plan", "mean plain")):
        with pytest.raises(Refused, match=why):
            fleet.start("plain", name)
    preview = requests.preview(db, UpgradeRequest(all=True), {"linux-64": NEW})
    assert [node.state for node in preview.nodes] == ["skipped", "current", "skipped", "waiting", "skipped"]
    assert operations.get(db, "upgrade") is None

    fleet.upgrade_one(fleet.start())
    nodes.set_presence(db, "returns", "here")
    fleet.upgrade_one(*fleet.batches())
    end = fleet.end()
    assert (end.words, end.failed) == ("2 upgraded, 1 had the release already, 2 left out", False)
    assert [note[:24] for note in end.notes] == ["left out away: it is los", "left out own: `llmgw nod"]


@pytest.mark.parametrize(("names", "copying"), [((), ["b"]), (("a", "b"), [])])
def test_a_node_that_goes_away_while_it_copies_is_not_waited_for(db, names, copying):
    fleet = Fleet(db, a="r1", b="r1")
    fleet.begin_copies(batch := fleet.start(*names))
    nodes.set_presence(db, "a", "unreachable")
    assert rolling.select(db, batch).copying == copying
    assert fleet.status().failed == bool(names)


def test_a_node_that_is_reinstalled_on_another_platform_gets_that_bundle_before_its_trial(db):
    fleet = Fleet(db, a="r1")
    fleet.begin_copies(batch := fleet.start())
    rolling.note_copy(db, CopyResult(run=batch.run, node="a"))
    fleet.report("a", platform="linux-aarch64")
    trials.begin(db, batch, fleet.now)
    assert (fleet.look(), rolling.select(db, batch).to_fetch) == (None, ["linux-aarch64"])
    assert fleet.batches() == [batch]


def test_the_first_rollback_stops_the_roll_and_a_second_run_takes_up_the_rest(db):
    fleet = Fleet(db, a="r1", b="r1", c="r1", d="r2")
    fleet.upgrade_one(old := fleet.start())
    fleet.trial(fleet.restarting(old), "undone", "old", cause="crash", why="the new agent stopped: boom")
    assert fleet.look() is None
    assert fleet.end().words.startswith("stopped at b: the new agent stopped: boom. It is rolled back to old")
    assert fleet.states() == {"a": "upgraded", "b": "failed", "c": "waiting", "d": "waiting"}
    first = fleet.start()
    assert fleet.begin_copies(old) == {}
    for batch in (first, first, fleet.batches()[1]):
        fleet.upgrade_one(batch)
    assert fleet.end().words == "3 upgraded, 1 had the release already"


@pytest.mark.parametrize("step", ["fetch", "copy", "switch"])
def test_a_failure_before_the_switch_stops_the_roll_with_its_cause(db, step):
    fleet, error = Fleet(db, a="r1", b="r1"), "the disk is full"
    batch = fleet.start()
    if step == "fetch":
        rolling.note_fetch_error(db, FetchError(run=batch.run, error=error))
    elif step == "copy":
        fleet.begin_copies(batch)
        rolling.note_copy(db, CopyResult(run=batch.run, node="b"))
        rolling.note_copy(db, CopyResult(run=batch.run, node="a", error=error))
    else:
        trials.note_error(db, TrialError(attempt=fleet.restarting(batch).switch.attempt, error=error))
    trials.begin(db, batch, fleet.now)
    assert fleet.look() is None
    end = fleet.end()
    assert end.failed
    assert error in end.words


def test_an_error_of_a_node_whose_guard_is_armed_waits_for_the_guard(db):
    fleet = Fleet(db, a="r1")
    trial = fleet.watching(fleet.start())
    trials.note_error(db, TrialError(attempt=trial.switch.attempt, error="the disk is full"))
    assert not fleet.status().ended
    fleet.trial(trial, "undone", "old", cause="timeout", why="not confirmed")
    assert fleet.look() is None
    assert "not confirmed; the disk is full" in fleet.end().words


@pytest.mark.parametrize("words", ["0 usable GPUs", "nvidia-smi fails"])
def test_a_new_agent_that_sees_less_than_the_old_one_is_never_kept(db, words):
    fleet = Fleet(db, a="r1")
    trial = fleet.watching(fleet.start())
    if "GPUs" in words:
        fleet.report("a", gpus=[])
    else:
        claim_commands.follow_health(db, "a", Health(problems=[words]))
    for _ in range(20):
        fleet.report("a")
        assert fleet.look().stage == "watching"
    fleet.trial(trial, "undone", "old", cause="timeout", why="not confirmed")
    assert fleet.look() is None
    assert words in fleet.end().words


@pytest.mark.parametrize(
    ("state_after", "kept"),
    [("ready", True), ("drained", True), ("backoff", False), ("failed", False), (None, False)],
)
def test_a_release_that_costs_a_node_an_engine_is_not_kept(db, state, state_after, kept):
    fleet = Fleet(db, a="r1")
    fleet.report("a", gpus=[])
    add_model(db)
    reconcile(db, state)
    serve_all(db)
    (replica,) = replicas.every(db)
    fleet.watching(fleet.start())
    if state_after == "drained":
        replicas.stop(db, replica.id, "a is draining, so that it no longer has it")
    else:
        seen = ShardReport(model="m", status=READY.model_copy(update={"state": state_after}))
        Intake(state)._store_shards(db, "a", {replica.id: seen} if state_after else {}, True)
    if state_after not in ("ready", "backoff"):
        replicas.release(db, replica.id)
    trial = fleet.settle("a")
    assert (trial.stage == "sound", f"{replica.id} no longer serves" in trial.words) == (kept, not kept)


@pytest.mark.parametrize(
    ("before", "after", "stage"),
    [
        ("", "", "sound"),
        ("", "no slurmd", "watching"),
        ("no slurmd", "no slurmd", "sound"),
        ("", None, "watching"),
    ],
)
def test_a_release_that_loses_its_hold_on_slurm_is_not_kept(db, before, after, stage):
    def report(error):
        sent = None if error is None else SlurmReport(error=error, tenancy=ObservedState(jobs=0))
        slurm.follow_report(db, "a", sent, first=True)

    fleet = Fleet(db, a="r1")
    slurm.enable(db, "ann", EnableRequest(controller="a", nodes=["a"]))
    report(before)
    fleet.watching(fleet.start())
    report(after)
    assert fleet.settle("a").stage == stage


def test_a_roll_that_a_backup_caught_half_way_takes_no_node_back_to_its_release(db):
    fleet = Fleet(db, a="r1", b="r1")
    fleet.restarting(fleet.start())
    waiting.begin(db, time.time())
    for name in ("a", "b"):
        fleet.report(name, release="newer still")
    assert fleet.look() is None
    end = fleet.end()
    assert (end.failed, end.words.endswith("again\n0 upgraded, 2 not reached")) == (True, True)


def test_an_agent_that_reports_once_and_falls_silent_is_not_kept_and_the_roll_ends(db):
    fleet = Fleet(db, a="r1", b="r1")
    fleet.watching(fleet.start())
    assert {(trial := fleet.look(9)) and trial.stage for _ in range(40)} == {"watching", None}
    assert "it rolls itself back to old" in fleet.end().words


def test_a_trial_that_ran_out_while_the_server_was_down_is_repeated_but_not_for_ever(db):
    fleet = Fleet(db, a="r1")
    trial, attempts = fleet.restarting(fleet.start()), set()
    while trial:
        assert trial.stage == "restarting"
        attempts.add(trial.switch.attempt)
        fleet.trial(trial, "undone", "old", cause="timeout", why="not confirmed")
        trial = fleet.look(3600)
    assert (fleet.end().failed, len(attempts)) == (True, trials.MOST_TRIALS)


def test_cancelling_lets_the_node_in_hand_finish_and_begins_no_other(db):
    fleet = Fleet(db, a="r1", b="r1")
    with pytest.raises(Refused, match="no upgrade is under way"):
        requests.cancel(db, "bob")
    batch = fleet.start(releases="https://me:hush@127.0.0.1:1/r")
    with pytest.raises(Refused, match="--cancel"):
        fleet.start()
    trial = fleet.watching(batch)
    requests.cancel(db, "bob")
    status = fleet.status()
    assert (status.ended, status.cancelling) == (False, True)
    fleet.trial(trial, "kept", "new")
    assert fleet.look() is None
    trials.begin(db, batch, fleet.now)
    end = fleet.end()
    assert (end.words, end.cancelled) == (
        "cancelled by bob\n1 upgraded, 1 not reached",
        True,
    )
    kept = f"{batch} {trial} {status} {operations.get(db, 'upgrade')} {events.find(db, EventQuery())}"
    assert "hush" not in kept


def test_a_node_that_is_still_on_trial_does_not_count_as_having_the_release(db):
    fleet = Fleet(db, a="r1")
    fleet.report("a", release="new", trial=TrialReport(attempt="x", old="old", new="new", state="trying"))
    assert fleet.begin_copies(fleet.start()) == {}
    assert "still ending an earlier upgrade" in fleet.end().notes[0]


def test_timings_under_which_no_trial_could_succeed_are_refused():
    with pytest.raises(ValueError, match="must be shorter than `upgrade_trial`"):
        Timings(upgrade_trial="5s")


def test_a_folder_of_releases_gives_its_bundle_and_an_empty_one_names_the_fix(state, tmp_path):
    source, folder = Cache(tmp_path / "elsewhere"), tmp_path / "releases"
    with pytest.raises(Refused, match="llmgw prefetch"):
        requests.obtain(state.cache, "linux-64", str(folder), lambda _: None)
    name = f"{__version__}-{source.put('b', b'bundle').sha256[:12]}"
    blob = source.put(f"llmgw-{name}-linux-64.tar.gz", b"bundle")
    bundle_releases.publish(source, Bundle(blob=blob, release=name, unpacked_size=1), "linux-64", folder)
    assert requests.obtain(state.cache, "linux-64", str(folder), lambda _: None).name == name
    assert state.cache.has(blob)
