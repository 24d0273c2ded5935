"""Clients that never try again, for showing that a restart loses no request."""

import json
import threading
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from tests.support.waiting import until


class Client:
    def __init__(self, host, port, key, trust=None):
        self.place, self.key, self.trust = (host, port), key, trust

    def connect(self):
        if self.trust:
            return HTTPSConnection(*self.place, timeout=90, context=self.trust)
        return HTTPConnection(*self.place, timeout=90)

    def begin(self, connection=None, *, stream=False, **fake):
        connection = connection or self.connect()
        body = {
            "model": "chat",
            "messages": [{"role": "user", "content": "Hi"}],
            "stream": stream,
            "fake": fake,
        }
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"x-api-key": self.key})
        return connection.getresponse()

    def status(self, connection=None):
        with closing(self.connect()) as own, self.begin(connection or own) as answer:
            answer.read()
            return answer.status

    @contextmanager
    def long_stream(self, engine_folder, gate):
        """Open throughout the block, and whole afterwards."""
        with closing(self.connect()) as connection, self.begin(connection, stream=True, gate=gate) as answer:
            assert answer.status == 200
            try:
                yield
            finally:
                (engine_folder / gate).touch()
            assert answer.read().endswith(b"data: [DONE]\n\n")

    @contextmanager
    def load(self, *, keep_alive=(True, True, False, False)):
        """A thread for each of `keep_alive`. Gives their outcomes, which must all be 200."""
        outcomes, done = [], threading.Event()

        def ask(reuse):
            with closing(self.connect()) as connection:
                while not done.wait(0.005):
                    try:
                        outcomes.append(self.status(connection if reuse else None))
                    except (OSError, HTTPException) as error:
                        outcomes.append(repr(error))
                        connection.close()

        def more():
            before = len(outcomes)
            until(lambda: len(outcomes) > before + 20, "more requests")

        threads = [threading.Thread(target=ask, args=(reuse,)) for reuse in keep_alive]
        for thread in threads:
            thread.start()
        try:
            more()
            yield outcomes
            more()
        finally:
            done.set()
            for thread in threads:
                thread.join()
        print(f"{len(outcomes)} requests")
        assert set(outcomes) == {200}, Counter(outcomes)
