"""Groups that are about to run out of tokens, or have. An account's or a key's budget concerns only its owner."""

from collections.abc import Iterator

from llmgw.control.attention.problem import Problem
from llmgw.control.attention.snapshot import Snapshot
from llmgw.proto.budgets import LOW, PERIODS, format_renewal


def groups(seen: Snapshot) -> Iterator[Problem]:
    for state in ("spent", "low"):
        for period in PERIODS:
            # A budget of nothing is how an admin pauses a group.
            found = [
                each
                for each in seen.group_budgets
                if (each.state, each.period) == (state, period) and each.tokens
            ]
            if not found:
                continue
            how = "its keys are refused" if state == "spent" else f"{LOW:.0%} or more is spent"
            yield Problem(
                kind="budget_spent" if state == "spent" else "budget_low",
                severity="warning",
                about="budget",
                names=[f"group {each.name}" for each in found],
                title=f"token budget {state}",
                detail=f"{how}, and it renews at {format_renewal(found[0].renews_at)}",
                advice=f"see `llmgw ctl budgets`; `llmgw ctl groups set NAME --tokens N/{period}` raises one",
            )
