"""`OnboardNode`: from an ssh address to a node that is ready to serve."""

from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from llmgw.proto import onboarding as calls
from llmgw.proto.calls import Call, In, Out, Ref, server_queue
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.onboarding import FabricAnswer, FabricCase, Onboarding, Session
from llmgw.workflows.operation import Operation, cancellable, reason
from llmgw.workflows.waiting import LONGEST_PAUSE

ANSWER_WITHIN = 600.0
"""The terminal that was to answer may have been closed."""
SERVER_GONE_AFTER = 20.0
_MEND = "Mend that and add it again, or use --ignore-checks."


@workflow.defn
class OnboardNode(Operation):
    """Installs llmgw on a machine over ssh, and waits until it has joined and has its engines."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._server: str | None = None
        self._outcome: tuple[str, str, bool] | None = None
        """The run, its last words, and whether it failed."""

    @workflow.signal
    async def name_fabrics(self, names: Any = None, *_: Any) -> None:
        with suppress(ActivityError, ValueError):
            await self.local_activity(calls.NAME_FABRICS, FabricAnswer(address=self.ref.subject, names=names))

    def overdue(self) -> bool:
        # A new run logs in again, and until it asks once more, it would refuse the answer.
        return super().overdue() and not self._question

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            intent = await self.read(calls.READ_ONBOARDING)
            if intent.onboarding is None:
                return
            await self.run_task(intent.onboarding.run, self._attempt(intent.onboarding))
            if self._outcome is None or self._outcome[0] != intent.onboarding.run:
                await self.renew_if_long()
                await self.wait()
            elif await self.finish(intent.generation, self._outcome[1], failed=self._outcome[2]):
                return

    async def _attempt(self, onboarding: Onboarding) -> None:
        self.notes, self._server = [], onboarding.server
        try:
            words, failed = await self._steps(onboarding)
        except ActivityError as error:
            words, failed = reason(error), True
        await self.step(words)
        self._outcome = (onboarding.run, words, failed)

    async def _over_ssh(self, call: Call[In, Out], argument: In) -> Out:
        if self._server:
            try:
                return await self._on(server_queue(self._server), call, argument, SERVER_GONE_AFTER)
            except ActivityError as error:
                if not isinstance(error.cause, ActivityTimeout):
                    raise
            self._server = None
            self.notes.append(
                "warning: the server that took the command is down; another logs in with its own keys"
            )
        return await self.on_server(call, argument)

    async def _steps(self, onboarding: Onboarding) -> tuple[str, bool]:
        await self.step("logging in")
        session = await self._over_ssh(calls.LOG_IN, onboarding)
        self.notes += session.notes
        await self.step("installing llmgw")
        await self._over_ssh(calls.INSTALL_RELEASE, session)
        await self.step("running doctor")
        examined = await self._over_ssh(calls.RUN_DOCTOR, session)
        self.notes += examined.notes
        if examined.problems and not onboarding.options.ignore_checks:
            return "\n".join([*examined.problems, _MEND]), True
        self.notes += [f"ignored: {problem}" for problem in examined.problems]
        session = await self._with_fabrics(session, examined.fabrics)
        if session.config.serve:
            await self.step("dialling its runners' ports")
            dialled = await self._over_ssh(calls.DIAL_BACK, session)
            self.notes += dialled.notes
            if dialled.problem and not onboarding.options.ignore_checks:
                return f"{dialled.problem}\n{_MEND}", True
            if dialled.problem:
                self.notes.append(f"ignored: {dialled.problem}")
        await self.step("issuing the certificate")
        await self._over_ssh(calls.CERTIFY_NODE, session)
        await self.step("starting the agent")
        await self._over_ssh(calls.START_AGENT, session)
        if session.config.node_exporter:
            await self.step("setting up the node exporter")
            try:
                self.notes.append(await self._over_ssh(calls.SET_UP_EXPORTER, session))
            except ActivityError as error:
                self.notes.append(f"warning: no node exporter: {reason(error)}")
        await self.step("waiting for the agent to join")
        await self.on_server(calls.AWAIT_JOIN, session)
        await self.step("waiting for the engines")
        return await self.ask_server_until_done(calls.AWAIT_ENGINES, session, LONGEST_PAUSE), False

    async def _with_fabrics(self, session: Session, suggestions: list[FabricSuggestion]) -> Session:
        asked_until = workflow.time() + (ANSWER_WITHIN if session.onboarding.options.interactive else 0)
        while True:
            seen = self.generation
            choice = await self.local_activity(
                calls.CHOOSE_FABRICS, FabricCase(session=session, suggestions=suggestions)
            )
            if not choice.unnamed or workflow.time() >= asked_until:
                break
            await self.step("waiting for a fabric's name", choice.unnamed)
            await self._changed_since(seen, asked_until)
        self.notes += choice.notes
        self.notes += [
            f"{each.description}; to use it, add the node again with --fabric {each.name}:{','.join(each.adapters)}"
            for each in choice.unnamed
        ]
        config = session.config.model_copy(update={"fabrics": choice.fabrics})
        return session.model_copy(update={"config": config, "notes": []})

    async def _changed_since(self, generation: int, until: float) -> None:
        with suppress(TimeoutError):
            wait = max(until - workflow.time(), 0.001)
            await workflow.wait_condition(
                lambda: self.generation != generation,
                timeout=wait,
                timeout_summary="Stop waiting for an answer",
            )
