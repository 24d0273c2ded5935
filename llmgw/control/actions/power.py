"""Setting a domain's power budget."""

from dataclasses import replace

from sqlalchemy import Connection

from llmgw.control.actions.invocation import Invocation, decides
from llmgw.control.maintenance import power
from llmgw.control.planning import fleet
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.power import SET_POWER_BUDGET, PowerBudget
from llmgw.store.decisions import Change
from llmgw.util.errors import NotFound, did_you_mean


@decides(SET_POWER_BUDGET)
def set_power_budget(db: Connection, call: Invocation, request: PowerBudget) -> Change[Answer[PowerBudget]]:
    seen, domain, watts = fleet.snapshot(db, call.config), request.domain, request.power
    earlier, warnings = seen.facility.budgets.get(domain), []
    if watts is not None:
        facility = seen.facility.model_copy(update={"budgets": {domain: watts}})
        warnings = power.warnings(replace(seen, facility=facility), [domain])
    elif earlier is None:
        near = did_you_mean(domain, seen.facility.budgets)
        raise NotFound(f"{domain} has no power budget{near}; `llmgw ctl facility` lists them")
    answer = Answer[PowerBudget](
        result=request,
        summary=f"The power budget of {domain} {call.be()} {power.in_words(watts)}; "
        f"it was {power.in_words(earlier)}.",
        warnings=warnings,
        changes=watts != earlier,
    )

    def change(db: Connection) -> Answer[PowerBudget]:
        if answer.changes:
            power.put(db, call.author, domain, watts)
        return answer

    return change
