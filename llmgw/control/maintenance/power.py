"""Changing power budgets. The planner starts nothing in a domain that is over its budget, and stops nothing for it."""

import logging
from collections.abc import Collection

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.placement.power import draws
from llmgw.proto.fleet import Fleet
from llmgw.store import events, power_budgets
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import did_you_mean
from llmgw.util.readable import format_power

log = logging.getLogger(__name__)


def in_words(watts: float | None) -> str:
    return "none" if watts is None else format_power(watts)


def put(db: Connection, author: str, domain: str, watts: float | None) -> None:
    power_budgets.put(db, domain, watts)
    events.record(db, author, f"set the power budget of {domain} to {in_words(watts)}")


def copy_from_file(db: Connection, config: ServerConfig) -> None:
    """At a server's start, follows each budget that has been added, edited or deleted in its `server.yaml`."""
    copied, stored = power_budgets.last_copied(db), power_budgets.stored(db)
    for domain in sorted(copied.keys() - config.facility.budgets.keys()):
        power_budgets.forget_copy(db, domain)
        if stored[domain] == copied[domain]:
            power_budgets.put(db, domain, None)
            events.record(
                db, SYSTEM, f"removed the power budget of {domain}, as server.yaml no longer has it"
            )
    for domain, watts in config.facility.budgets.items():
        if copied.get(domain) != watts:
            power_budgets.put(db, domain, watts, from_file=True)
            events.record(
                db, SYSTEM, f"took the power budget of {domain} from server.yaml: {in_words(watts)}"
            )
        elif stored[domain] != watts:
            log.warning(
                "the power budget of %s is %s, as a command has set it; remove its older one from server.yaml",
                domain,
                in_words(stored[domain]),
            )


def warnings(fleet: Fleet, domains: Collection[str]) -> list[str]:
    """Of those `domains` whose budget covers no node, or is already passed."""
    found, every = [], draws(fleet)
    for each in every:
        if each.domain not in domains or each.usable is None:
            continue
        if not each.nodes:
            near = did_you_mean(each.domain, (other.domain for other in every if other.nodes))
            found.append(f"No node is in {each.domain} yet{near}.")
        elif each.draw > each.usable:
            found.append(
                f"{each.domain} counts {format_power(each.draw)}, and only {format_power(each.usable)} of its "
                "budget is usable. Nothing in it is stopped, but no replica starts there, not even in place of "
                "one that fails. To draw less, drain some of its nodes."
            )
    return found
