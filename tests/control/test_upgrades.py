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
from llmgw.control.upgrades import requests, rolling
from llmgw.proto.calls import Outcome
from llmgw.proto.events import EventQuery
from llmgw.proto.files import Blob
from llmgw.proto.reports import Gpu, Health, ShardReport, TrialReport
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_node import ObservedState, SlurmReport
from llmgw.proto.upgrades import Done, Fetch, Release, UpgradeRequest
from llmgw.server.agent_api.intake import Intake
from llmgw.store import events, nodes, operations, replicas
from llmgw.util.errors import Refused
from tests.support.stored import READY, add_model, add_node, at_once, reconcile, serve_all

NEW = Release(name="new", blob=Blob(name="b", size=1, sha256="5" * 64), unpacked_size=1)


class Fleet:
    """Plays the workflow and the nodes, on a clock of its own."""

    def __init__(self, db, **racks):
        self.db, self.now, self.tried, self.copied = db, time.time(), [], []
        for name, rack in racks.items():
            labels = {"llmgw.io/rack": rack} if rack else {}
            add_node(db, name, release="old", upgradable=True, labels=labels, gpus=[Gpu(index=0)])

    def start(self, *names, **more):
        return at_once(
            self.db, requests.prepare_start, "ann", UpgradeRequest(nodes=names, all=not names, **more)
        )

    def report(self, name, **machine):
        node = nodes.get(self.db, name)
        update = {"machine": node.machine.model_copy(update=machine), "seen_at": self.now}
        nodes.save(self.db, node.model_copy(update=update))

    def trial(self, turn, state, release, **more):
        trial = TrialReport(attempt=turn.switch.attempt, old="old", new="new", state=state, **more)
        self.report(turn.node, release=release, trial=trial)

    def look(self, after=1.0):
        self.now += after
        return rolling.next_turn(self.db, Timings(), self.now)

    def done(self, turn, node, error=None):
        rolling.note(self.db, Done(run=turn.run, key=turn.key, do=turn.do, node=node, error=error))

    def until(self, *wanted):
        for _ in range(500):
            if (turn := self.look()).do in wanted:
                return turn
            assert turn.do not in ("end", "fail"), turn.step
            if turn.do == "fetch":
                rolling.pin(self.db, Fetch(run=turn.run, platform=turn.platform), NEW)
            elif turn.do == "copy":
                self.copied.append(list(turn.copies))
                for node in turn.copies:
                    assert operations.granted(self.db, node, NEW.blob.sha256)
                    self.done(turn, node)
            elif turn.do == "switch":
                self.tried.append(turn.node)
                self.trial(turn, "trying", "new")
            elif turn.do == "keep":
                self.trial(turn, "kept", "new")
            else:
                self.report(turn.node)
        raise AssertionError(turn.step)

    def states(self):
        return {node.node: node.state for node in requests.last(self.db).nodes}


def test_a_roll_goes_rack_by_rack_and_switches_one_node_at_a_time(db):
    wide = {f"w{index}": "r10" for index in range(1, 11)}
    fleet = Fleet(db, loose=None, b="r2", a="r2", **wide)
    fleet.start()
    assert fleet.until("end").step == "13 upgraded"
    assert fleet.tried == ["a", "b", *wide, "loose"]
    assert fleet.copied == [["a", "b"], list(wide)[:8], ["w9", "w10"], ["loose"]]
    assert events.find(db, EventQuery(node="b"))[-1].what == "upgraded b from old to new"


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

    fleet.start()
    fleet.until("keep")
    nodes.set_presence(db, "returns", "here")
    end = fleet.until("end")
    assert end.step == "2 upgraded, 1 had the release already, 2 left out"
    assert [note[:24] for note in end.notes] == ["left out away: it is los", "left out own: `llmgw nod"]


@pytest.mark.parametrize(("names", "end"), [((), "end"), (("a", "b"), "fail")])
def test_a_node_that_goes_away_while_it_copies_is_not_waited_for(db, names, end):
    fleet = Fleet(db, a="r1", b="r1")
    fleet.start(*names)
    fleet.until("copy")
    nodes.set_presence(db, "a", "unreachable")
    fleet.until(end)
    assert fleet.tried == ([] if names else ["b"])


def test_the_first_rollback_stops_the_roll_and_a_second_run_takes_up_the_rest(db):
    fleet = Fleet(db, a="r1", b="r1", c="r1", d="r2")
    fleet.start()
    fleet.until("keep")
    fleet.trial(fleet.until("switch"), "undone", "old", cause="crash", why="the new agent stopped: boom")
    end = fleet.until("fail")
    assert end.step.startswith("stopped at b: the new agent stopped: boom. It is rolled back to old")
    assert fleet.states() == {"a": "upgraded", "b": "failed", "c": "waiting", "d": "waiting"}
    assert operations.finish(db, Outcome(id="upgrade", generation=end.generation, step="", failed=True))
    fleet.start()
    assert fleet.until("end").step == "3 upgraded, 1 had the release already"


@pytest.mark.parametrize("step", ["fetch", "copy", "switch"])
def test_a_failure_before_the_switch_stops_the_roll_with_its_cause(db, step):
    fleet = Fleet(db, a="r1", b="r1")
    fleet.start()
    fleet.done(fleet.until(step), "a", "the disk is full")
    assert "the disk is full" in fleet.until("fail").step
    assert not fleet.tried


@pytest.mark.parametrize("words", ["0 usable GPUs", "nvidia-smi fails"])
def test_a_new_agent_that_sees_less_than_the_old_one_is_never_kept(db, words):
    fleet = Fleet(db, a="r1")
    fleet.start()
    turn = fleet.until("wait")
    if "GPUs" in words:
        fleet.report("a", gpus=[])
    else:
        claim_commands.follow_health(db, "a", Health(problems=[words]))
    for _ in range(20):
        fleet.report("a")
        assert fleet.look().do == "wait"
    fleet.trial(turn, "undone", "old", cause="timeout", why="not confirmed")
    assert words in fleet.until("fail").step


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
    fleet.start()
    fleet.until("wait")
    if state_after == "drained":
        replicas.stop(db, replica.id, "a is draining, so that it no longer has it")
    else:
        seen = ShardReport(model="m", status=READY.model_copy(update={"state": state_after}))
        Intake(state)._store_shards(db, "a", {replica.id: seen} if state_after else {}, True)
    if state_after not in ("ready", "backoff"):
        replicas.release(db, replica.id)
    fleet.now += Timings().upgrade_settle
    fleet.report("a")
    turn = fleet.look()
    assert (turn.do == "keep", f"{replica.id} no longer serves" in turn.step) == (kept, not kept)


@pytest.mark.parametrize(
    ("before", "after", "do"),
    [("", "", "keep"), ("", "no slurmd", "wait"), ("no slurmd", "no slurmd", "keep"), ("", None, "wait")],
)
def test_a_release_that_loses_its_hold_on_slurm_is_not_kept(db, before, after, do):
    def report(error):
        sent = None if error is None else SlurmReport(error=error, tenancy=ObservedState(jobs=0))
        slurm.follow_report(db, "a", sent, first=True)

    fleet = Fleet(db, a="r1")
    slurm.enable(db, "ann", EnableRequest(controller="a", nodes=["a"]))
    report(before)
    fleet.start()
    fleet.until("wait")
    report(after)
    fleet.now += Timings().upgrade_settle
    fleet.report("a")
    assert fleet.look().do == do


def test_a_roll_that_a_backup_caught_half_way_takes_no_node_back_to_its_release(db):
    fleet = Fleet(db, a="r1", b="r1")
    fleet.start()
    fleet.until("switch")
    waiting.begin(db, time.time())
    for name in ("a", "b"):
        fleet.report(name, release="newer still")
    turn = fleet.look()
    assert (turn.do, turn.step.endswith("again\n0 upgraded, 2 not reached")) == ("fail", True)


def test_an_agent_that_reports_once_and_falls_silent_is_not_kept_and_the_roll_ends(db):
    fleet = Fleet(db, a="r1", b="r1")
    fleet.start()
    fleet.until("wait")
    turns = [fleet.look(9) for _ in range(40)]
    assert {turn.do for turn in turns} == {"wait", "fail"}
    assert "it rolls itself back to old" in turns[-1].step


def test_a_trial_that_ran_out_while_the_server_was_down_is_repeated_but_not_for_ever(db):
    fleet = Fleet(db, a="r1")
    fleet.start()
    turn, attempts = fleet.until("switch"), set()
    while turn.do == "switch":
        attempts.add(turn.switch.attempt)
        fleet.trial(turn, "undone", "old", cause="timeout", why="not confirmed")
        turn = fleet.look(3600)
    assert (turn.do, len(attempts)) == ("fail", rolling.MOST_TRIALS)


def test_cancelling_lets_the_node_in_hand_finish_and_begins_no_other(db):
    fleet = Fleet(db, a="r1", b="r1")
    with pytest.raises(Refused, match="no upgrade is under way"):
        requests.cancel(db, "bob")
    fleet.start(releases="https://me:hush@127.0.0.1:1/r")
    with pytest.raises(Refused, match="--cancel"):
        fleet.start()
    turn = fleet.until("wait")
    requests.cancel(db, "bob")
    assert fleet.until("fail").step == "cancelled by bob\n1 upgraded, 1 not reached"
    assert "hush" not in f"{turn} {operations.get(db, 'upgrade')} {events.find(db, EventQuery())}"


def test_a_node_that_is_still_on_trial_does_not_count_as_having_the_release(db):
    fleet = Fleet(db, a="r1")
    fleet.report("a", release="new", trial=TrialReport(attempt="x", old="old", new="new", state="trying"))
    fleet.start()
    assert "still ending an earlier upgrade" in fleet.until("end").notes[0]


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
