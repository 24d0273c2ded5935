"""A restore's wait: holding reports, saying what differs, and taking the operator's word."""

import time

from sqlalchemy import Connection, delete

from llmgw.artifacts.cache import key_of
from llmgw.control.maintenance import turns
from llmgw.control.restore.differences import differences
from llmgw.control.restore.found import keys_made_since
from llmgw.control.rolls import requests as rolls
from llmgw.control.upgrades import requests as upgrades
from llmgw.proto.accounts import Account, why_unsafe
from llmgw.proto.reports import NodeReport
from llmgw.proto.restore import LOOK, VALID_AGAIN, ConfirmRequest, RestoreView
from llmgw.proto.slurm_node import SlurmReport
from llmgw.security.identity import Role
from llmgw.security.keys import Holder
from llmgw.store import accounts, certificates, events, gateways, nodes, restores, routes
from llmgw.store.decisions import Change
from llmgw.store.operations import SYSTEM
from llmgw.store.tables.access import sign_ins
from llmgw.store.tables.servers import report_streams, servers
from llmgw.util.errors import Refused
from llmgw.util.readable import format_moment


def begin(db: Connection, taken_at: float) -> None:
    """On a store that has just come out of a backup."""
    for table in (servers, report_streams, sign_ins):
        db.execute(delete(table))
    gateways.forget_all(db)
    rolls.abandon(db, "a restore from a backup")
    turns.abandon_all(db, "the store was restored from a backup")
    upgrades.abandon(db, "the store was restored from a backup; run `llmgw node upgrade` again")
    # One that only had its certificate then may have joined since.
    certified = {name for role, name, _ in certificates.expiries(db) if role == Role.NODE.value}
    restores.begin(db, taken_at, certified | {id for id, _, _ in nodes.last_seen(db)})
    events.record(db, SYSTEM, f"restored the backup of {format_moment(taken_at)}. {VALID_AGAIN}")


def hear_mark(db: Connection, node: str, mark: int) -> None:
    restores.note_mark(db, node, mark)
    routes.changed(db)


def hold_report(db: Connection, holder: Holder, report: NodeReport, *, first: bool) -> bool:
    """False if the report is to be taken in as usual."""
    if (restore := restores.get(db)) is None:
        return False
    node = holder.identity.name
    earlier = next(iter(restores.held_reports(db, node)), None)
    if earlier is None and not restore.paused and certificates.known(db, holder.fingerprint):
        return False
    if not certificates.known(db, holder.fingerprint):
        # It was certified after the backup. Unrecorded, it could be neither renewed nor revoked.
        certificates.record(db, holder.fingerprint, holder.identity, holder.not_after)
        restores.backdate(db, holder.fingerprint, restore)
    if report.slurm:
        _keep_uids(db, report.slurm)
    if report.shards is not None or report.machine is not None:
        routes.changed(db)
    if earlier and earlier.report and not first:
        report = earlier.report.model_copy(update={name: new for name, new in report if new is not None})
    restores.hold_report(db, node, report, holder.fingerprint, confirmed=bool(earlier and earlier.confirmed))
    return True


def _keep_uids(db: Connection, report: SlurmReport) -> None:
    """A newer user becomes a removed account. Or its uid, and so its files, would go to the next new one."""
    known = accounts.every(db) if report.accounts else []
    logins, uids, now = {each.login for each in known}, {each.uid for each in known}, time.time()
    for user in report.accounts or ():
        if user.login not in logins and user.uid not in uids and not why_unsafe(user.uid, user.uid):
            accounts.put(db, Account(login=user.login, uid=user.uid, created_at=now, removed_at=now))
            logins.add(user.login)
            uids.add(user.uid)


def unheard(db: Connection, held: list[restores.HeldReport]) -> list[str]:
    joined = {id for id, _, _ in nodes.last_seen(db)}
    return [each.node for each in held if each.report is None and each.node in joined]


def view(db: Connection) -> RestoreView:
    if (restore := restores.get(db)) is None:
        return RestoreView()
    held = restores.held_reports(db)
    found, silent = differences(db, held), unheard(db, held)
    if not (restore.paused or found):
        return RestoreView(taken_at=restore.taken_at, unheard=silent)
    differing = len({each.node for each in found})
    causes = [f"{_nodes(differing)} from the backup"] if found else []
    if silent:
        causes.append(f"{len(silent)} not heard from yet")
    withheld = keys_made_since(db) > 0
    if withheld:
        causes.append("new gateways refuse the backup's API keys, since some may have been revoked")
    if restore.paused and not causes:
        causes.append("it may make revoked keys, tokens or accounts valid again")
    stopped = "no operation runs" if restore.paused else "nothing is done on those"
    summary = f"a restore waits, and {stopped}: {'; '.join(causes)}. {LOOK} lists what differs"
    return RestoreView(
        waiting=True,
        summary=summary,
        paused=restore.paused,
        keys_withheld=withheld,
        taken_at=restore.taken_at,
        differences=found,
        unheard=silent,
        digest=key_of([each.model_dump() for each in found]),
    )


def _nodes(count: int) -> str:
    return "1 node differs" if count == 1 else f"{count} nodes differ"


def prepare_confirm(db: Connection, author: str, request: ConfirmRequest) -> Change[RestoreView]:
    """It covers only what was seen. A node that is first heard later, and differs, waits for another."""
    seen = view(db)
    if not seen.waiting:
        raise Refused(seen.summary)
    if request.digest != seen.digest:
        raise Refused(f"the differences have changed, so nothing is confirmed; {LOOK} lists them")
    heard = restores.heard(db)
    entries = [
        events.Entry(f"accepted for {each.node}: {each.what}; {each.then}", [each.node])
        for each in seen.differences
    ]

    def confirm(db: Connection) -> RestoreView:
        restores.confirm(db, heard)
        routes.changed(db)
        events.record_many(db, author, [*entries, events.Entry("confirmed the restore")])
        return seen

    return confirm
