"""The steps of `node add` that go over ssh. Each logs in afresh and is safe to repeat."""

import importlib
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from sqlalchemy import Connection

from llmgw.activities.control import bare_machine, dialling
from llmgw.activities.support import implements, in_thread, tell_transfer
from llmgw.artifacts import bundle_releases, exporter
from llmgw.control import servers
from llmgw.control.cluster import Cluster
from llmgw.control.nodes import membership, onboarding
from llmgw.engines.vllm import builds as vllm
from llmgw.host.network import address_towards
from llmgw.proto import onboarding as calls
from llmgw.proto.address import Address
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.base import Message
from llmgw.proto.doctor import Expectations, Findings
from llmgw.proto.names import check_node_id
from llmgw.proto.onboarding import INSTALL_ROOT, Dialled, Examined, Listening, Onboarding, Session, Setup
from llmgw.proto.views import IssueRequest
from llmgw.store.machines import Machine
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.tasks import off_loop

if TYPE_CHECKING:
    from llmgw.clients.ssh.shell import Shell

ATTEMPTS = 4
"""For a connection that breaks half way. A machine that refuses is not asked again."""
EXPORTER_UPLOAD = INSTALL_ROOT / "node_exporter.new"


@asynccontextmanager
async def _shell(intent: Onboarding) -> AsyncIterator["Shell"]:
    # Loaded on first use and off the loop: asyncssh would add a third of a second to every start.
    await off_loop(lambda: importlib.import_module("llmgw.clients.ssh.login"))
    from llmgw.clients.ssh.login import logged_in

    async with logged_in(intent.address, intent.options) as shell:
        yield shell


async def _on_node(shell: "Shell", verb: str, given: Message, argument: object = "") -> str:
    script = 'exec "$(readlink -f "$1/current")/bin/python" -I -m llmgw.activities.node.setup "$2" "$3"'
    stdin = given.model_dump_json().encode()
    return await shell.as_root(script, INSTALL_ROOT, verb, argument, stdin=stdin, timeout=300)


class Onboard:
    """The activities of `OnboardNode` that need this server's ssh keys."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @implements(calls.LOG_IN, give_up_after=ATTEMPTS)
    async def log_in(self, intent: Onboarding) -> Session:
        async with _shell(intent) as shell:
            found = await bare_machine.survey(shell)
            config = await self._cluster.store.read(self._settings, intent, found, shell.local_address)
            login = intent.options.login.model_copy(update={"user": shell.user})
            machine = Machine(address=intent.address, login=login, node=config.node, boot_id=found.boot_id)
            was = found.config.node if found.config else None
            await self._cluster.store.write(onboarding.claim_name, machine, found.machine_id, was)
        return Session(onboarding=intent, platform=found.platform, config=config, notes=shell.notes)

    def _settings(
        self, db: Connection, intent: Onboarding, found: bare_machine.Survey, towards_node: str
    ) -> AgentConfig:
        """What the node has, with this run's flags over it."""
        options = intent.options
        settings: dict[str, Any] = found.config.model_dump() if found.config else {}
        flags = options.settings.model_dump(include=set(intent.given))
        if flags.keys() & {"mgmt_addr", "mgmt_if"}:
            settings |= {"mgmt_addr": None, "mgmt_if": None}
        settings |= flags | {"labels": settings.get("labels", {}) | flags.get("labels", {})}
        settings["node"] = options.node or settings.get("node") or found.hostname
        try:
            check_node_id(settings["node"])
        except ValueError as error:
            raise Refused(f"its hostname {error}; or add it with --node NAME") from None
        settings["servers"] = (
            options.servers
            or settings.get("servers")
            or servers.api_addresses(db, self._cluster.config, self._address_for(towards_node))
        )
        return AgentConfig.model_validate(settings)

    def _address_for(self, towards_node: str) -> str:
        if self._cluster.config.advertise:
            return servers.advertised(self._cluster.config)
        listen = Address.parse(self._cluster.config.agent_listen)
        if listen.is_loopback and not Address(towards_node, listen.port).is_loopback:
            raise Refused(
                f"the agent API listens on {listen}, which other machines cannot reach; set `agent_listen: "
                f"0.0.0.0:{listen.port}` in server.yaml and restart the server, or name a way in with --server"
            )
        return str(Address(towards_node, listen.port) if listen.is_wildcard else listen)

    @implements(calls.INSTALL_RELEASE, give_up_after=ATTEMPTS)
    async def install_release(self, session: Session) -> None:
        stored = await self._cluster.store.read(onboarding.under_way, session.onboarding.address)
        cache, releases = self._cluster.cache, stored.options.releases if stored else None
        release = await in_thread(
            lambda tell: bundle_releases.obtain(cache, session.platform, releases, tell)
        )
        async with _shell(session.onboarding) as shell:
            await bare_machine.install(shell, release, cache.path(release.blob.sha256), tell_transfer)

    @implements(calls.RUN_DOCTOR, give_up_after=ATTEMPTS)
    async def run_doctor(self, session: Session) -> Examined:
        chosen = self._cluster.config.engines.get("vllm")
        async with _shell(session.onboarding) as shell:
            expectations = Expectations(
                config=session.config,
                clock_skew=await _clock_skew(shell),
                vllm_version=(chosen and chosen.version) or vllm.DEFAULT_VERSION,
            )
            answer = await _on_node(shell, "doctor", expectations)
        try:
            findings = Findings.model_validate_json(answer)
        except ValidationError:
            raise Refused("doctor's answer cannot be read; run `llmgw doctor` on the machine") from None
        said = {"ok": [], "warning": [], "problem": list[str]()}
        for check in findings.checks:
            said[check.level].append(
                f"{check.name}: {check.detail}" + (f". Fix: {check.fix}" if check.fix else "")
            )
        notes = [f"warning: {each}" for each in said["warning"]]
        return Examined(notes=notes, problems=said["problem"], fabrics=findings.fabrics)

    @implements(calls.DIAL_BACK, give_up_after=ATTEMPTS)
    async def dial_back(self, session: Session) -> Dialled:
        setup = Setup(config=session.config, run=session.onboarding.run)
        async with _shell(session.onboarding) as shell:
            try:
                listening = Listening.model_validate_json(await _on_node(shell, "listen", setup))
                problem = await _why_blocked(shell, setup, listening)
                # A machine that the server cannot reach is told one rule at a time.
                tell = session.config.fabrics or not problem
                notes = json.loads(await _on_node(shell, "peers", setup)) if tell else []
            except (ValidationError, json.JSONDecodeError):
                return Dialled(problem="runners: the machine's answer about its ports cannot be read")
            except Refused as error:
                return Dialled(problem=f"runners: {error}")
        if not listening.ports:
            # Its own replicas may have them all, and that must not stop a repair.
            notes.append(
                f"warning: every port in {session.config.runner_ports} is in use, so no further replica can "
                "start; widen the range with --runner-ports"
            )
        return Dialled(problem=problem, notes=notes)

    @implements(calls.CERTIFY_NODE, give_up_after=ATTEMPTS)
    async def certify_node(self, session: Session) -> None:
        async with _shell(session.onboarding) as shell:
            csr = await _on_node(shell, "request", Setup(config=session.config))
            request = IssueRequest(node=session.config.node, csr=csr[:8192], servers=session.config.servers)
            issued = await self._cluster.store.write(membership.issue, self._cluster, SYSTEM, request)
            await _on_node(shell, "accept", Setup(config=session.config, certificates=issued.certificates))

    @implements(calls.START_AGENT, give_up_after=ATTEMPTS)
    async def start_agent(self, session: Session) -> None:
        async with _shell(session.onboarding) as shell:
            await _on_node(shell, "start", Setup(config=session.config, run=session.onboarding.run))

    @implements(calls.SET_UP_EXPORTER, give_up_after=2)
    async def set_up_exporter(self, session: Session) -> str:
        cache, github = self._cluster.cache, self._cluster.config.github
        try:
            blob, why = (
                await in_thread(lambda tell: exporter.fetch(cache, session.platform, github, tell)),
                "",
            )
        except LlmgwError as error:
            blob, why = None, f"{error}; and "
        async with _shell(session.onboarding) as shell:
            if blob:
                await bare_machine.upload_program(
                    shell, blob, cache.path(blob.sha256), EXPORTER_UPLOAD, tell_transfer
                )
            try:
                said = await _on_node(
                    shell, "exporter", Setup(config=session.config), EXPORTER_UPLOAD if blob else ""
                )
            except LlmgwError as error:
                raise type(error)(f"{why}{error}") from None
        return said.strip()[:500]


async def _why_blocked(shell: "Shell", setup: Setup, listening: Listening) -> str | None:
    if not (failures := await dialling.failures(listening, setup.run)):
        return None
    problem = (
        f"runners: the server cannot reach {failures[0]}, so no replica could serve on ports "
        f"{setup.config.runner_ports}."
    )
    try:
        source = await off_loop(lambda: address_towards(Address(listening.host, listening.ports[0])))
    except OSError:
        source = ""
    advice = await _on_node(shell, "blocked", setup.model_copy(update={"listening": listening}), source)
    return f"{problem} {advice.strip()[:2000]}"


async def _clock_skew(shell: "Shell") -> float | None:
    """The least skew that the measurement allows, so that a slow link is not taken for a wrong clock."""
    await shell.as_root("true")
    before = time.time()
    answer = await shell.as_root("date +%s.%N")
    try:
        theirs = float(answer)
    except ValueError:
        return None
    return theirs - min(max(theirs, before), time.time()) if abs(theirs) < 1e12 else None
