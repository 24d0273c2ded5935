"""Rolls in the store alone."""

from llmgw.control.attention import checks
from llmgw.control.maintenance import turns
from llmgw.control.rolls import progress, requests
from llmgw.proto.calls import Outcome
from llmgw.proto.reports import FEATURES
from llmgw.proto.rolls import RollRequest, ScriptFile
from llmgw.proto.turns import Order, StepEnd
from llmgw.store import operations, rolls
from llmgw.store import turns as stored_turns
from tests.support.stored import add_node, at_once

SCRIPT = ScriptFile(name="update.sh", text="echo hunter2\n")
MENDED = ScriptFile(name="update.sh", text="echo mended\n")


class Fleet:
    """Takes the steps that the workflows would."""

    def __init__(self, db, state):
        self.db, self.state = db, state

    def add(self, rack, *ids, **machine):
        for id in ids:
            basics = {"own_unit": True, "features": FEATURES, "labels": {"llmgw.io/rack": rack}}
            add_node(self.db, id, **basics | machine)

    def request(self, **more):
        return RollRequest(**{"all": "nodes" not in more and "domain" not in more, "run": SCRIPT} | more)

    def roll(self, **more):
        return at_once(self.db, requests.prepare, self.state.config, "ann", self.request(**more))

    def advance(self):
        """Gives the roll's status once it has to wait, or has ended."""
        while True:
            progress.collect(self.db)
            status = progress.status(self.db, self.state.config, 0)
            if status.ended:
                generation = operations.generation(self.db, "roll")
                outcome = Outcome(id="roll", generation=generation, step=status.words, failed=status.failed)
                assert progress.finish(self.db, outcome)
            if not status.next:
                return status
            if not progress.begin_turn(self.db, self.state.config, status.next):
                assert status.next in [stop.node for stop in rolls.last(self.db).at("skipped")]

    def end_step(self, id, error="", script=None):
        turn = stored_turns.under_way(self.db, id)
        order = Order(owner="roll", attempt=turn.attempt, step=turn.step)
        turns.end_step(self.db, StepEnd(node=id, order=order, error=error, script=script))

    def end_turn(self, id):
        while stored_turns.under_way(self.db, id):
            self.end_step(id)

    def play(self, failing=None):
        """Gives the nodes that were out together, in order."""
        found = []
        while running := self.advance().running:
            found.append(running)
            for id in running:
                self.end_step(id, "it broke") if id == failing else self.end_turn(id)
        return found

    def problems(self):
        return {
            (each.kind, *each.names) for each in checks.listing(self.db, self.state) if each.about == "node"
        }
