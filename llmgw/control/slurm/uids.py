"""Accounts whose uid is another's on one of Slurm's machines, where their jobs would run as that other."""

from sqlalchemy import Connection

from llmgw.proto.accounts import UIDS
from llmgw.proto.slurm_node import SlurmReport, TakenId
from llmgw.store import accounts


def taken(report: SlurmReport | None) -> list[TakenId]:
    return [*report.uid_clashes, *report.local_ids] if report else []


def holder(report: SlurmReport | None, login: str, uid: int) -> str | None:
    """Who else has that number on the machine."""
    others = (each for each in taken(report) if each.number == uid and each.name != login)
    return next((f"the {each.kind} {each.name}" for each in others), None)


def clash(db: Connection, report: SlurmReport | None) -> str | None:
    for account in accounts.current_with_uids(db, {each.number for each in taken(report)}):
        if other := holder(report, account.login, account.uid):
            return (
                f"{other} there has the number {account.uid} of the account {account.login}, whose jobs would run "
                f"as {other}; renumber {other}, or cancel the account's jobs and remove it"
            )
    return None


def unchecked(db: Connection) -> str | None:
    """For a machine with an agent of 0.1.0, which reports no clash."""
    for account in accounts.current(db):
        if account.uid not in UIDS:
            return (
                f"its agent is too old for the uid of the account {account.login}; run `llmgw node upgrade`"
            )
    return None
