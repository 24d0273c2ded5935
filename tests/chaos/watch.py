"""Holds the cluster to the invariants all the time: the hosts five times a second, and the API every 3 s."""

import itertools
import threading
import time
import traceback
from collections import Counter, deque
from contextlib import suppress

from tests.chaos import census, invariants, load
from tests.chaos.invariants import COMMANDS, GPUS, HOLDS, JOBS, OPERATIONS, OWNERS, REQUESTS, Look, Moment
from tests.chaos.site import Away

LABELLED = "g4"
SETTLED = 3.0
"""How long a replica must have been well to count as healthy. The gateway probes it every 2 s."""


class Watch:
    def __init__(self, site, say):
        self.site, self.say = site, say
        self.breaches, self.counts, self.errors = [], Counter(), []
        self.context = lambda: ""
        """Names the seed and the faults, for a breach's report."""
        self.promises, self.closed = {}, None
        self.harmed, self.cut = frozenset(), []
        self.moments = deque(maxlen=3000)
        self.healthy = []
        self.protected = []
        """The engines and jobs that no fault harms and no command asks to stop."""
        self.labelling = threading.Lock()
        self._well_since, self._routed = {}, set()
        self._stop, self._threads = threading.Event(), []
        self._one_census = threading.Lock()

    def __enter__(self):
        self._start(self._every, 0.2, self.count_hosts)
        self._start(self._every, 3.0, self.look)
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def start_load(self):
        numbers = itertools.count()
        self._start(self._every, 3.0, lambda: self.label(f"n{next(numbers)}", self.site.ask))
        for model, continuable in load.CLIENTS:
            self._start(load.client, self.site, model, continuable, self.judge, self._stop)

    def _start(self, work, *arguments):
        def guarded():
            try:
                work(*arguments)
            except Exception:  # noqa: BLE001 - A checker that died unnoticed would pass everything.
                self.errors.append(traceback.format_exc())

        self._threads.append(thread := threading.Thread(target=guarded))
        thread.start()

    def _every(self, pause, work, *arguments):
        while not self._stop.wait(pause):
            with suppress(Away):
                work(*arguments)

    def check(self, invariant, evidence):
        for words in evidence:
            if (invariant, words) not in self.breaches:
                self.breaches.append((invariant, words))
                self.say(f"BREACH of '{invariant}': {words}\n        {self.context()}")

    def harm(self, replicas):
        with self._one_census:
            self.harmed |= set(replicas)

    def protect(self):
        """From now on, what is healthy must not be stopped. Returns the hosts' censuses."""
        censuses = self.count_hosts()
        self.protected = [*self.healthy, *(job for each in censuses for job in each.of("job"))]
        return censuses

    def promise(self, words, shows):
        self.counts["commands"] += 1
        self.promises[words] = (time.monotonic(), shows)

    def label(self, key, ask):
        """A command every 3 s, whatever is down. One that no server acknowledged may be lost."""
        node = LABELLED
        with self.labelling:
            ask(f"/nodes/{node}/labels", {"set": {key: "x"}})
            self.promise(f"label {node} {key}=x", lambda look: key in look.node(node)["labels"])

    def withdraw_promises(self):
        """After a last look at them. The labels go too, since a node takes only so many."""
        with self.labelling:
            labels = self.look(self.site.command).node(LABELLED)["labels"]
            self.promises = {}
            if keys := [key for key, value in labels.items() if value == "x"]:
                self.site.command(f"/nodes/{LABELLED}/labels", {"remove": keys})

    def look(self, ask=None):
        ask, at = ask or self.site.ask, time.monotonic()
        look = Look(at, *(ask(path) for path in ("/nodes", "/replicas", "/operations", "/models")))
        self.counts["looks"] += 1
        self.check(COMMANDS, invariants.lost_commands(look, dict(self.promises)))
        self.check(OPERATIONS, invariants.silent_operations(look))
        self.check(GPUS, invariants.gpus_in_store(look))
        if closed := self.closed:
            self.check(HOLDS, invariants.placed_in_store(look, closed))
        return look

    def count_hosts(self):
        with self._one_census:
            censuses = [census.take(host) for host in self.site.hosts.values()]
            self.counts["censuses"] += 1
            for each in censuses:
                self.check(GPUS, invariants.gpus_on_host(each))
                self.check(JOBS, invariants.jobs_beside_engines(each))
                self.check(OWNERS, invariants.engines_off_the_ledger(each))
                if closed := self.closed:
                    self.check(HOLDS, invariants.placed_on_host(each, closed))
            self._note_health(censuses)
            return censuses

    def _note_health(self, censuses):
        now, well, ready = time.monotonic(), set(), set()
        with suppress(FileNotFoundError):
            table = (self.site.first.folder / "gateway/routes.json").read_text()
            # Once routed, it counts even if llmgw takes it out of the table again: that may be the mistake.
            self._routed |= {id for each in censuses for id in each.replicas if id in table}
        for each in censuses:
            if each.node in self.cut:
                self.harmed |= each.replicas
                continue
            runners = {runner.replica: runner for runner in each.of("runner") if not runner.frozen}
            for engine in each.of("engine"):
                wanted = engine.replica not in each.ledger["stopped"]
                runs = engine.replica in runners and not engine.frozen
                if wanted and runs and census.is_ready(self.site.hosts[each.node], engine):
                    ready.add(engine)
                    if engine.replica in self._routed:
                        well.add(engine)
        self.check(invariants.UNASKED, invariants.stopped_unasked(self.protected, censuses, ready))
        self._well_since = {engine: self._well_since.get(engine, now) for engine in well}
        self.healthy = [engine for engine, since in self._well_since.items() if now - since > SETTLED]
        self.moments.append(Moment(now, frozenset(engine.replica for engine in self.healthy), self.harmed))

    def judge(self, answer):
        self.counts["requests"] += 1
        if answer.error:
            self.count_hosts()
        moments = [moment for moment in self.moments.copy() if moment.at > answer.began - 1]
        evidence = list(invariants.failed_request(answer, moments))
        self.check(REQUESTS, evidence)
        if answer.error and not evidence:
            cut = answer.text and not answer.continuable
            self.counts["cut, and not continuable" if cut else "with no healthy replica"] += 1
