"""An inference request, from its admission to its last byte. `states.py` has the table that it follows."""

import time
from dataclasses import dataclass, field
from functools import partial

from llmgw.gateway import failures, rewrites, shaping, template_probe
from llmgw.gateway.admission import Ticket
from llmgw.gateway.apis import CHAT, refuse
from llmgw.gateway.attempt import Attempt
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.budgets import Hold
from llmgw.gateway.chunks import ChunkStream
from llmgw.gateway.continuation import Continuation, cannot_continue, engine_of
from llmgw.gateway.dialects import Dialect
from llmgw.gateway.failover import Failover
from llmgw.gateway.failures import Cause, Failure
from llmgw.gateway.receiving import Receiving
from llmgw.gateway.request_log import note_end
from llmgw.gateway.states import TRANSITIONS, Event, State
from llmgw.gateway.table import Key, Model
from llmgw.gateway.translating import Translating
from llmgw.proto.traffic import Outcome
from llmgw.relay.errors import ApiError

# Every request needs these, and Python 3.11 takes as long to find an enum's member as to make three calls.
_RECEIVING, _DONE = State.RECEIVING, State.DONE


@dataclass(slots=True, eq=False, repr=False)
class Request(Receiving):
    """Moves one request through its states, and is the only one to write to its client.

    Its `Ticket` holds its quota and its slot, its `Failover` finds it backends, and an `Attempt` reads the answer
    of one of them.
    """

    _state: State = State.RECEIVING
    _translating: Translating | None = None
    _attempt: Attempt | None = None
    """The present one. While RESUMING, the one that was cut."""
    _rewrites: int = 0
    _instructs_late: bool = False
    """Whether the chat may have an instruction that a template would drop."""
    # From the admission on.
    _body: Body = field(init=False)
    _ticket: Ticket = field(init=False)
    _failover: Failover = field(init=False)
    _asks_for_usage: bool = field(init=False)
    """Whether fields are added that make a stream give its usage."""

    def _move(self, event: Event) -> None:
        self._state = TRANSITIONS[self._state][event]

    def _admit(self, key: Key, model: Model, body: Body, hold: Hold | None) -> None:
        context, exchange, path = self._context, self._exchange, self._api.path
        self._body = body = self._prepare(body, model)
        self._ticket = ticket = context.admission.admit(key, model, body)
        # At once, since only an admitted request closes its ticket when it fails.
        self._move("admitted")
        ticket.entry.id, ticket.entry.api = exchange.id, path
        exchange.extra_fields += ticket.headers
        api = self._api
        if hold is not None:
            hold.take(body, api.generates)
            ticket.hold = hold
            if self._waits_since:
                ticket.waited = time.monotonic() - self._waits_since
            exchange.extra_fields += hold.headers
        self._failover = Failover(
            context.table, context.prober, ticket, api, model.name, model.adapter, model.backends
        )
        self._asks_for_usage = body.stream and api.stream is ChunkStream
        self._turn.then(self, self._find_backend)

    def _prepare(self, body: Body, model: Model) -> Body:
        """What the model's backends are asked."""
        headers = self._exchange.headers
        translation, body, self._instructs_late = shaping.for_model(self._api, body, model, headers)
        if translation is not None:
            self._api, self._translating = CHAT, Translating(self, translation, body)
        return body

    # QUEUED and RESUMING

    def _find_backend(self) -> None:
        if backend := self._failover.take():
            self._turn.then(self, self._ask, backend)
        else:
            self.after(self._failover.wait(), self._ask)

    def _resume(self, cut: Attempt, continuation: Continuation, found: tuple[Backend, Dialect]) -> None:
        backend, dialect = found
        self._ticket.entry.continued = True
        if not cut.flowing:
            self._ticket.entry.retries += 1
        self._ask(backend, continuation.resume(dialect), dialect)

    def _ask(self, backend: Backend, body: Body | None = None, dialect: Dialect | None = None) -> None:
        context, failover = self._context, self._failover
        if self._instructs_late and body is None and not backend.keeps_instructions.get(self._model):
            fitting = template_probe.fitted(backend, self._model, self._body, context.limits.connect)
            self.after(fitting, partial(self._ask_fitted, backend))
            return
        if self._translating and self._translating.translation.prefilled and dialect is None:
            self.after(engine_of(backend, context.limits.connect), partial(self._ask_to_go_on, backend))
            return
        api, usage = self._api, self._asks_for_usage
        dialect = dialect or context.table.dialect(backend.engine)
        try:
            content = shaping.for_backend(
                api, body or self._body, backend, dialect, self._model, failover.adapter, usage
            )
        except ApiError as refusal:
            self.fail(refusal)
            return
        if not backend.is_replica:
            failover.note_peers(backend)
        self._move("backend asked")
        # A translation stands between the attempts and this.
        owner, stream = self._translating or self, self._attempt.stream if self._attempt else None
        per_chunk = usage and dialect.usage_per_chunk
        self._attempt = Attempt(owner, context.limits, api, self._body, backend, content, per_chunk, stream)
        if self._exchange.caller.blocked_since:
            self.on_blocked(True)

    def _ask_fitted(self, backend: Backend, body: Body) -> None:
        # Another backend may have another template, so a chat that this one takes as it is stays in doubt.
        self._body, self._instructs_late = body, backend.keeps_instructions.get(self._model, False)
        self._ask(backend)

    def _ask_to_go_on(self, backend: Backend, engine: str) -> None:
        assert self._translating is not None
        dialect = self._context.table.dialect(engine)
        self._body = shaping.to_go_on(self._body, self._translating.translation, dialect)
        self._ask(backend, None, dialect)

    # SENT, STREAMING and FORWARDING: what an attempt reports

    def on_first_token(self, attempt: Attempt) -> None:
        self._ticket.first_token()
        self._failover.answered()

    def on_part(self, attempt: Attempt, data: bytes) -> None:
        if self._exchange.started:
            self._exchange.write(data)
            return
        if attempt.stream is not None:
            self._move("stream began")
        else:
            self._move("large answer began")
            # The engine has done its work, however slowly the client takes the rest.
            self._ticket.free_slot()
        self._exchange.start(attempt.call.status, attempt.header_lines(), data)

    def on_end(self, attempt: Attempt, data: bytes, outcome: Outcome) -> None:
        self._turn.then(self, self._finish, attempt, data, outcome)

    def _finish(self, attempt: Attempt, data: bytes, outcome: Outcome) -> None:
        self._settle(outcome)
        if self._exchange.started:
            self._exchange.end(data)
        else:
            self._exchange.reply(attempt.call.status, attempt.header_lines(), data)

    def on_refusal(self, attempt: Attempt, text: bytes) -> None:
        if self._state is State.SENT and self._reshape(attempt, text):
            attempt.close()
            self._ask(attempt.backend)
        else:
            path = self._exchange.path.removeprefix(b"/v1")
            self.on_failure(attempt, failures.of_status(attempt.backend, attempt.call, text, path))

    def _reshape(self, attempt: Attempt, refusal: bytes) -> bool:
        """Whether the request now has a form that is worth sending to the same backend."""
        status = attempt.call.status
        if self._asks_for_usage and shaping.refuses_usage(attempt.backend, status, refusal):
            # Its chunks are counted instead.
            self._asks_for_usage = False
            if self._translating:
                self._body = self._body.without("stream_options")
            return True
        if self._rewrites >= rewrites.MOST:
            return False
        if (rewritten := rewrites.after_refusal(self._api, self._body, status, refusal)) is None:
            return False
        self._body = rewritten
        self._rewrites += 1
        return True

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        attempt.close()
        if self._state is _DONE:
            return
        if failure.cause is Cause.BAD_REQUEST:
            self.fail(failure.error)
        elif self._state is State.STREAMING and isinstance(attempt.stream, ChunkStream):
            self._on_cut(attempt, Continuation(self._api, self._body, attempt.stream), failure)
        else:
            self._try_another(attempt.backend, failure)

    def _try_another(self, failed: Backend, failure: Failure) -> None:
        error = self._failover.record(failed, failure)
        if self._state is State.SENT and self._failover.may_try_again(failure):
            self._leave_backend()
            self._attempt = None
            self._ticket.entry.retries += 1
            self._find_backend()
        else:
            self.fail(error)

    def _on_cut(self, attempt: Attempt, continuation: Continuation, failure: Failure) -> None:
        failover, context = self._failover, self._context
        ending = continuation.ending(context.table.dialect(attempt.backend.engine))
        if ending is not None:
            # Some servers hang up with no [DONE], and one that has given the whole answer is not to be blamed.
            if failure.cause is not Cause.DIED:
                failover.record(attempt.backend, failure)
            (self._translating or self).on_end(attempt, ending, "ok")
            return
        error = failover.record(attempt.backend, failure)
        failover.record_cut(attempt)
        if not failover.may_try_again(failure):
            self.fail(error)
        elif why := continuation.obstacle():
            self.fail(cannot_continue(error, why))
        else:
            self._leave_backend()
            search = failover.wait_to_continue(continuation, error, context.limits.connect)
            self.after(search, partial(self._resume, attempt, continuation))

    def _leave_backend(self) -> None:
        self._move("backend failed")
        self._ticket.free_slot()

    # Any state: what the client's connection reports

    def on_blocked(self, blocked: bool) -> None:
        if self._state is not _RECEIVING:
            self._ticket.note_pause(blocked)
        if self._attempt is not None:
            self._attempt.call.pause(blocked)

    def on_tick(self, now: float) -> None:
        if self._state in (State.QUEUED, State.RESUMING):
            self._ticket.note_waiting(now)
        elif (attempt := self._attempt) is not None:
            if not attempt.flowing:
                self._ticket.note_waiting(now)
            longest = self._context.limits.stalled_in_the_way
            if attempt.call.paused and self._body.stream and self._ticket.is_in_the_way(now, longest):
                self._exchange.caller.reset()
            else:
                attempt.check_silence(now)

    def on_left(self) -> None:
        self._settle("aborted")

    # The way to DONE

    def fail(self, error: ApiError) -> None:
        exchange = self._exchange
        if exchange.finished:
            return
        stream = self._translating or (self._attempt.stream if self._attempt else None)
        if exchange.started or error.status >= 500:
            self._settle("failed", error)
        else:
            self._settle("limited" if error.status == 429 else "rejected", error)
        if not exchange.started and isinstance(stream, Translating) and stream.must_stream(error):
            exchange.reply(200, b"content-type: text/event-stream\r\n", stream.error_event(error))
        elif not exchange.started:
            refuse(exchange, error)
        elif stream is not None:
            exchange.end(stream.error_event(error))
        else:
            exchange.break_off()

    def _settle(self, outcome: Outcome, error: ApiError | None = None) -> None:
        """Frees the slot and the quota, and counts the request and its tokens. Nothing else does.

        It comes before the answer's last bytes, so that a client's next request finds its slot free.
        """
        state, attempt = self._state, self._attempt
        if state is _DONE:
            return
        self._move("ended")
        # They refer to this, which would keep the body in memory until a collection.
        self._attempt = self._translating = None
        if self._task is not None:
            self._stop_waiting()
        if state is _RECEIVING:
            self._context.admission.log.add_unadmitted(self._exchange, outcome, error, self._model)
            if outcome != "aborted":
                self._context.admission.count_refusal(self._model, outcome)
            return
        if outcome != "ok":
            note_end(self._ticket.entry, outcome, error, stalled=self._ticket.is_paused)
        prompt, completion, cached, estimated = self._used(attempt, outcome)
        if attempt is not None:
            attempt.close()
        self._ticket.close(outcome, prompt, completion, cached, estimated)

    def _used(self, attempt: Attempt | None, outcome: Outcome) -> tuple[int, int, int, bool]:
        """The prompt's, the answer's and the cached tokens, and whether the first is an estimate."""
        return (0, 0, 0, False) if attempt is None else attempt.used(outcome)
