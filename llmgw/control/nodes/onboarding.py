"""`node add`: storing the request, and deciding which node a machine is and what its fabrics are called."""

import os
import secrets

from pydantic import ValidationError
from sqlalchemy import Connection

from llmgw.control.maintenance import locations
from llmgw.proto.onboarding import (
    Adding,
    AddOptions,
    AddRequest,
    FabricAnswer,
    FabricCase,
    FabricChoice,
    Login,
    Onboarding,
    Target,
    onboard_ref,
)
from llmgw.store import events, labels, machines, nodes, operations
from llmgw.store.machines import Machine
from llmgw.util.errors import BadInput, Refused


def add(db: Connection, author: str, request: AddRequest, server: str | None = None) -> list[Adding]:
    targets = {target.address: target for target in map(Target.parse, request.addresses)}
    for flag, value in (("--node", request.node), ("--mgmt-addr", request.settings.mgmt_addr)):
        if value and len(targets) > 1:
            raise BadInput(f"{flag} describes one machine; give one address with it")
    started, wanted = [], {}
    for address, target in targets.items():
        earlier = machines.get(db, address)
        given = request.login.model_dump(exclude_none=True) | ({"user": target.user} if target.user else {})
        try:
            login = Login.model_validate(_remembered(earlier) | given)
        except ValidationError:
            raise BadInput(f"{target.user!r} is not a user's name") from None
        node = request.node or (earlier.node if earlier else None)
        if request.settings.labels:
            overrides = labels.of_node(db, node) if node else {}
            wanted[node or address] = labels.merged(request.settings.labels, overrides)
        options = {name: getattr(request, name) for name in AddOptions.model_fields} | {"login": login}
        intent = Onboarding(
            run=secrets.token_hex(8),
            address=address,
            options=AddOptions(**options),
            given=sorted(request.settings.model_fields_set),
            server=server,
        )
        operations.request(db, onboard_ref(address), author, intent)
        events.record(db, author, f"adding the machine at {address}", node=node)
        started.append(Adding(address=address, operation=onboard_ref(address).id))
    if wanted:
        locations.check(db, wanted)
    return started


def _remembered(machine: Machine | None) -> dict[str, object]:
    """Without a key file that has gone since: it would fail every later run, which never named it."""
    login = machine.login if machine else Login()
    gone = login.identity is not None and not os.access(login.identity, os.R_OK)
    return login.model_dump(exclude={"identity"} if gone else None)


def under_way(db: Connection, address: str) -> Onboarding | None:
    operation = operations.get(db, onboard_ref(address).id)
    return Onboarding.model_validate(operation.intent) if operation and operation.state == "running" else None


def claim_name(db: Connection, machine: Machine, machine_id: str, was: str | None) -> None:
    """Records that the machine is this node, unless another is. `was` is the node that it says it has been.

    The boot id tells machines apart, because clones of one image share their machine id and host keys.
    """
    assert machine.node and machine.boot_id
    for other in machines.booted_as(db, machine.boot_id):
        if other.address != machine.address and under_way(db, other.address):
            raise Refused(
                f"{machine.address} and {other.address} are one machine, which is already being added"
            )
    if was not in (None, machine.node) and nodes.get(db, was or ""):
        raise Refused(
            f"{machine.address} is already node {was}; leave out --node, or to rename it, stop its agent and "
            f"run `llmgw node remove {was}` once it is lost"
        )
    node, holder = nodes.get(db, machine.node), next(iter(machines.named(db, machine.node)), None)
    same_address = holder is not None and holder.address == machine.address
    rival = holder.address if holder and not same_address and under_way(db, holder.address) else None
    if node and node.machine.boot_id != machine.boot_id and not same_address:
        # A silent node may be this machine, rebooted at a new address.
        returned = node.presence != "here" and was == node.id and node.machine.machine_id == machine_id
        rival = None if returned else holder.address if holder else node.machine.address
    if rival:
        raise Refused(
            f"two machines are called {machine.node}: {rival} and {machine.address}. Change the hostname of one, "
            f"or add it with --node NAME. If {rival} is gone for good, run `llmgw node remove {machine.node}` first"
        )
    machines.save(db, machine)


def name_fabrics(db: Connection, author: str, answer: FabricAnswer) -> None:
    intent, operation = under_way(db, answer.address), operations.get(db, onboard_ref(answer.address).id)
    asked = {suggestion.name: suggestion for suggestion in operation.question} if operation and intent else {}
    if intent is None or not answer.names.keys() <= asked.keys():
        raise Refused(
            f"{answer.address} is not waiting for that answer; use `llmgw node add --fabric` instead"
        )
    for suggested, name in answer.names.items():
        machines.name_fabric(db, asked[suggested].identity, name)
        events.record(
            db, author, f"named the fabric of {', '.join(asked[suggested].adapters)}: {name or 'none'}"
        )
    answered = intent.model_copy(update={"answers": intent.answers | answer.names})
    operations.request(db, onboard_ref(answer.address), author, answered)


def choose_fabrics(db: Connection, case: FabricCase) -> FabricChoice:
    """Flags and the node's earlier settings come first, then this run's answers, then earlier answers."""
    onboarding, named = case.session.onboarding, case.session.config.fabrics
    if named:
        for suggestion in case.suggestions if "fabrics" in onboarding.given else ():
            for name in (
                name for name, adapters in named.items() if set(adapters) <= set(suggestion.adapters)
            ):
                machines.name_fabric(db, suggestion.identity, name)
        return FabricChoice(fabrics=named, unnamed=[], notes=[])
    answers = (under_way(db, onboarding.address) or onboarding).answers
    fabrics: dict[str, list[str]] = {}
    unnamed, notes = [], []
    for suggestion in case.suggestions:
        chosen = answers.get(suggestion.name, machines.fabric_name(db, suggestion.identity))
        if chosen:
            fabrics.setdefault(chosen, []).extend(suggestion.adapters)
            why = (
                ""
                if suggestion.name in answers
                else ", as named for an earlier node that reports the same fabric"
            )
            notes.append(f"{', '.join(suggestion.adapters)}: fabric {chosen}{why}")
        elif suggestion.name not in answers:
            unnamed.append(suggestion)
    return FabricChoice(fabrics=fabrics, unnamed=unnamed, notes=notes)
