"""What drains keep, changes to keys, logins' former holders, dead endpoints, clock jumps, incidents, signals,
and lending by demand.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_accounts = sa.table("accounts", sa.column("login"), sa.column("created_at"), sa.column("former_holders"))
_keys = sa.table("api_keys", sa.column("account"), sa.column("name"), sa.column("revoked_at"))
_usage = sa.table("usage", sa.column("account"), sa.column("key"), sa.column("at"), sa.column("span"))


def _set_former_holders_apart() -> None:
    """A key that was revoked before its account was made belonged to an earlier holder of the login."""
    op.add_column("accounts", sa.Column("former_holders", sa.Integer(), nullable=False, server_default="0"))
    db = op.get_bind()
    older_key = sa.exists().where(
        _keys.c.account == _accounts.c.login, _keys.c.revoked_at < _accounts.c.created_at
    )
    for login, since in db.execute(
        sa.select(_accounts.c.login, _accounts.c.created_at).where(older_key)
    ).all():
        former = f"{login}~1"
        db.execute(sa.update(_accounts).filter_by(login=login).values(former_holders=1))
        old_keys = sa.update(_keys).where(_keys.c.account == login, _keys.c.revoked_at < since)
        db.execute(old_keys.values(account=former))
        # In the bucket in which the login changed hands, only the key's name tells the two apart.
        own_names = sa.select(_keys.c.name).where(_keys.c.account == login)
        not_own = (_usage.c.at + _usage.c.span <= int(since)) | _usage.c.key.not_in(own_names)
        old_usage = sa.update(_usage).where(_usage.c.account == login, _usage.c.at < since, not_own)
        db.execute(old_usage.values(account=former))


def _add_offers() -> None:
    op.create_table(
        "offers",
        sa.Column("node", sa.Text(), primary_key=True),
        sa.Column("address", sa.Text()),
        sa.Column("sets", sa.Text(), nullable=False),
    )
    op.create_table(
        "weight_sets",
        sa.Column("weights", sa.Text(), primary_key=True),
        sa.Column("files", sa.Text(), primary_key=True),
    )


def _add_listeners() -> None:
    op.create_table(
        "listeners",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("written_at", sa.Double(), nullable=False),
        sa.Column("heard_at", sa.Double(), nullable=False),
    )
    op.create_table(
        "punctual_nodes",
        sa.Column("node", sa.Text(), primary_key=True),
        sa.Column("listener", sa.Text(), nullable=False, index=True),
    )
    op.create_index("ix_nodes_presence", "nodes", ["presence"])


def _add_groups() -> None:
    op.create_table(
        "groups",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("models", sa.JSON(none_as_null=True)),
        sa.Column("budget", sa.Text()),
        sa.Column("revision", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "memberships",
        sa.Column("login", sa.Text(), primary_key=True),
        sa.Column("group", sa.Text(), primary_key=True, index=True),
    )
    op.add_column("accounts", sa.Column("budget", sa.Text()))
    op.add_column("api_keys", sa.Column("group", sa.Text()))
    op.add_column("api_keys", sa.Column("budget", sa.Text()))
    op.create_index("ix_api_keys_group", "api_keys", ["group"])


def _date_last_use_of_keys() -> None:
    """From their usage, which knows a key by its account and name, and to the hour at worst."""
    op.add_column("api_keys", sa.Column("used_at", sa.Double()))
    db = op.get_bind()
    keys = sa.table(
        "api_keys", *map(sa.column, ("sha256", "account", "name", "created_at", "revoked_at", "used_at"))
    )
    by = (_usage.c.account, _usage.c.key)
    ends = sa.select(*by, sa.func.max(_usage.c.at), sa.func.max(_usage.c.at + _usage.c.span)).group_by(*by)
    last = {(account, name): (start, end) for account, name, start, end in db.execute(ends)}
    for key in db.execute(sa.select(keys)).all():
        start, end = last.get((key.account or "", key.name), (0, 0))
        if end > key.created_at and (key.revoked_at is None or start <= key.revoked_at):
            db.execute(
                sa.update(keys).filter_by(sha256=key.sha256).values(used_at=max(start, key.created_at))
            )


def _track_changes_to_keys() -> None:
    op.add_column("api_keys", sa.Column("revision", sa.BigInteger()))
    op.create_index("ix_api_keys_revision", "api_keys", ["revision"])
    op.create_index("ix_api_keys_prefix", "api_keys", ["prefix"])
    op.create_index("ix_api_keys_name_account", "api_keys", ["name", "account"])
    op.create_table(
        "gateway_workers",
        sa.Column("sender", sa.Text(), primary_key=True),
        sa.Column("gateway", sa.Text(), nullable=False),
        sa.Column("heard_at", sa.Double(), nullable=False),
        sa.Column("keys_revision", sa.BigInteger(), nullable=False),
        sa.Column("trouble", sa.Text()),
        sa.Column("table_revision", sa.BigInteger()),
    )
    op.add_column("restore_nodes", sa.Column("revocation_mark", sa.BigInteger()))


def _say_what_a_grace_keeps() -> None:
    """A stored grace of exactly the built-in ten minutes is taken for one that nobody wrote."""
    for table in ("claims", "holds"):
        op.add_column(table, sa.Column("keeps", sa.Text(), nullable=False, server_default="all"))
    op.add_column("holds", sa.Column("deadline_after", sa.Double()))
    op.add_column("holds", sa.Column("relabelled", sa.JSON(none_as_null=True)))
    op.add_column("replicas", sa.Column("blocked", sa.Boolean()))
    op.execute("UPDATE holds SET deadline_after = deadline - since")
    op.execute("UPDATE holds SET keeps = 'keep_serving' WHERE grace <> 600")
    op.execute(
        "UPDATE claims SET keeps = 'keep_serving' WHERE effect = 'drain' AND ("
        "owner IN (SELECT 'hold:' || domain FROM holds WHERE grace <> 600) "
        "OR (owner NOT LIKE 'hold:%' AND abs(grace_ends - since - 600) > 1))"
    )
    db = op.get_bind()
    members = sa.table("slurm_members", sa.column("node"), sa.column("state", sa.JSON()))
    claims = sa.table("claims", *map(sa.column, ("node", "owner", "effect", "keeps")))
    for node, state in db.execute(sa.select(members)).all():
        lend = sa.update(claims).filter_by(node=node, owner="slurm", effect="drain")
        if state.get("force"):
            db.execute(lend.values(keeps="none"))
        elif state.get("until"):
            db.execute(lend.values(keeps="last"))
        else:
            db.execute(lend.filter_by(keeps="all").values(keeps="last"))


def _add_single_sign_on() -> None:
    op.create_table(
        "identities",
        sa.Column("login", sa.Text(), primary_key=True),
        sa.Column("issuer", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False, index=True),
        sa.Column("why", sa.Text(), nullable=False),
        sa.Column("vouched_at", sa.Double(), nullable=False),
        sa.Column("refused_at", sa.Double()),
        sa.Column("ends_at", sa.Double()),
        sa.Column("linked", sa.Boolean(), nullable=False),
        sa.Column("linux_user", sa.Boolean(), nullable=False),
        sa.Column("reminded", sa.Boolean(), nullable=False),
        sa.Column("remind_at", sa.Double(), nullable=False),
    )
    op.create_index("ix_identities_subject", "identities", ["issuer", "subject"], unique=True)
    op.create_table(
        "refresh_tokens",
        sa.Column("login", sa.Text(), primary_key=True),
        sa.Column("sealed", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("check_at", sa.Double(), nullable=False, index=True),
    )


def _mark_incidents() -> None:
    """Earlier formats have them only as sentences. A backoff or an upgrade that is under way goes by them."""
    op.add_column("events", sa.Column("incident", sa.Text()))
    op.add_column("events", sa.Column("replica", sa.Text()))
    db = op.get_bind()
    events = sa.table("events", *map(sa.column, ("id", "author", "what", "model", "incident", "replica")))
    sentences = {
        "replica_failed": r"replica (\S+) failed: .*",
        "replica_vanished": r"stopping replica (\S+): \S+ no longer has it",
    }
    own = sa.select(events.c.id, events.c.what).where(events.c.author == "llmgw", events.c.model.is_not(None))
    found = [
        {"event": id, "incident": kind, "replica": match[1]}
        for id, what in db.execute(own)
        for kind, sentence in sentences.items()
        if (match := re.fullmatch(sentence, what, re.DOTALL))
    ]
    if found:
        db.execute(sa.update(events).where(events.c.id == sa.bindparam("event")), found)


def _add_notifications() -> None:
    op.create_table(
        "troubles",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("troubles", sa.JSON(none_as_null=True), nullable=False),
    )
    op.create_table(
        "outbox",
        sa.Column("receiver", sa.Text(), primary_key=True),
        sa.Column("number", sa.BigInteger(), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("notification", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("due", sa.Double(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text(), nullable=False),
    )


def _add_bookings_and_restarts() -> None:
    op.add_column("replicas", sa.Column("mark", sa.JSON(none_as_null=True)))
    op.create_table(
        "bookings",
        sa.Column("domain", sa.Text(), primary_key=True),
        sa.Column("booking", sa.JSON(none_as_null=True), nullable=False),
    )


def _add_signals() -> None:
    op.add_column("operations", sa.Column("cancelled", sa.Boolean()))
    op.create_table(
        "signals",
        sa.Column("operation", sa.Text(), primary_key=True),
        sa.Column("generation", sa.BigInteger(), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("input", sa.JSON(none_as_null=True), nullable=False),
    )


def _add_lending_by_demand() -> None:
    op.add_column("scaling", sa.Column("peaks", sa.JSON(none_as_null=True)))
    for table, key, key_type, value in (
        ("slurm_queue", "node", sa.Text(), "queue"),
        ("slurm_auto", "id", sa.Integer(), "state"),
        ("load_history", "at", sa.BigInteger(), "peaks"),
        ("gpu_history", "at", sa.BigInteger(), "sample"),
    ):
        op.create_table(
            table,
            sa.Column(key, key_type, primary_key=True),
            sa.Column(value, sa.JSON(none_as_null=True), nullable=False),
        )
    op.create_table(
        "slurm_requeues",
        sa.Column("node", sa.Text(), primary_key=True),
        sa.Column("reported", sa.BigInteger(), nullable=False),
        sa.Column("total", sa.BigInteger(), nullable=False),
    )


def _add_power_budgets() -> None:
    op.create_table(
        "power_budgets",
        sa.Column("domain", sa.Text(), primary_key=True),
        sa.Column("watts", sa.Double()),
        sa.Column("from_file", sa.Double()),
    )


def _add_scripts() -> None:
    for table, keys in (("scripts", ("sha256",)), ("script_outputs", ("node", "step"))):
        op.create_table(
            table,
            *(sa.Column(key, sa.Text(), primary_key=True) for key in keys),
            sa.Column("text", sa.Text(), nullable=False),
            sa.Column("kept_at", sa.Double(), nullable=False),
        )


def _add_fault_history() -> None:
    op.create_table(
        "fault_history",
        sa.Column("node", sa.Text(), primary_key=True),
        sa.Column("history", sa.JSON(), nullable=False),
    )


def _add_grants() -> None:
    op.create_table(
        "replaced_tokens",
        sa.Column("sha256", sa.Text(), primary_key=True),
        sa.Column("salt", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
    )
    grants = op.create_table(
        "access_grants",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("author", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("account", sa.Text()),
        sa.Column("detail", sa.Text(), nullable=False),
    )
    op.create_index("ix_access_grants_author_at", "access_grants", ["author", "at"])
    rows = [(str(number), *row) for number, row in enumerate(_earlier_grants())]
    op.bulk_insert(grants, [dict(zip(grants.c.keys(), row, strict=True)) for row in rows])


def _earlier_grants() -> Iterator[tuple[float, str, str, str | None, str]]:
    """Earlier formats have most of them only as sentences. A key whose event is gone counts as the admin token's."""
    db = op.get_bind()
    accounts = sa.table("accounts", sa.column("login"), sa.column("ssh_keys", sa.JSON()))
    ssh_keys = {row.login: row.ssh_keys for row in db.execute(sa.select(accounts))}
    key_makers, ssh_setters = {}, {}
    for at, author, what in db.execute(
        sa.text("SELECT at, author, what FROM events WHERE author <> 'llmgw' ORDER BY id")
    ):
        if match := re.match(r"created key (\S+?)(?: of (\S+))?: ", what):
            key_makers[match[1], match[2]] = author
        elif match := re.fullmatch(r"(made a sign-in link for|set the password of) (\S+)", what):
            yield at, author, "link" if "link" in match[1] else "password", match[2], ""
        elif match := re.fullmatch(r"(added|changed) account ([^\s:]+)(.*)", what):
            verb, login, rest = match.groups()
            if verb == "added":
                yield at, author, "account", login, ""
            if "role" in rest:
                yield at, author, "role", login, "user"
            if verb == "added" or "ssh keys" in rest:
                ssh_setters[login] = (at, author)
    for login, (at, author) in ssh_setters.items():
        yield from ((at, author, "ssh_key", login, key) for key in ssh_keys.get(login, []))
    keys = "SELECT created_at, name, account, origin, sha256 FROM api_keys WHERE revoked_at IS NULL"
    for at, name, account, origin, sha256 in db.execute(sa.text(keys)):
        author = key_makers.get((name, account), "admin") if origin == "admin" else account or "admin"
        yield at, author, "key", account, sha256
    for at, author, login, sha256 in db.execute(
        sa.text("SELECT created_at, created_by, login, sha256 FROM personal_tokens")
    ):
        yield at, author, "token", login, sha256


def _add_spending() -> None:
    """What was used before the upgrade counts against a budget that is set in the same day or month."""
    spending = op.create_table(
        "spending",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("period", "payer", "source")),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in ("summed", "told", "held")),
        sa.Column("told_at", sa.Double(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False, index=True),
    )
    op.create_table(
        "spending_sources",
        sa.Column("source", sa.Text(), primary_key=True),
        sa.Column("heard_at", sa.Double(), nullable=False),
    )
    db, spent = op.get_bind(), Counter[tuple[str, str]]()
    tokens = sa.func.sum(sa.cast(sa.column("prompt_tokens") + sa.column("completion_tokens"), sa.Double))
    by = (_usage.c.key, _usage.c.account, _accounts.c.former_holders)
    query = sa.select(*by, tokens).outerjoin(_accounts, _accounts.c.login == _usage.c.account).group_by(*by)
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    for period, start in ((f"{today:%Y-%m-%d}", today), (f"{today:%Y-%m}", today.replace(day=1))):
        for key, login, former_holders, used in db.execute(
            query.where(_usage.c.at >= int(start.timestamp()))
        ):
            account = f"account:{login}#{former_holders or 0}" if login else ""
            for payer in filter(None, (f"key:{key}/{account}", account)):
                spent[period, payer] += int(used)
    rest = {"source": "", "told": 0, "held": 0, "told_at": 0.0, "revision": 0}
    rows = [
        {"period": period, "payer": payer, "summed": min(used, 2**53 - 1), **rest}
        for (period, payer), used in spent.items()
    ]
    op.bulk_insert(spending, rows)


def _counts(*names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.BigInteger(), nullable=False, server_default="0") for name in names]


def _sum_usage(source: sa.TableClause, spans: list[int], target: sa.Table, span: int) -> None:
    """A stretch of time in each statement, since years of usage in one would outlast its time limit."""
    db, stretch, counts = (
        op.get_bind(),
        max(span, 4 * 86400),
        ("requests", "prompt_tokens", "completion_tokens"),
    )
    start = (source.c.at - source.c.at % sa.literal_column(str(span))).label("start")
    by = (start, source.c.account, source.c.key, source.c.model)
    totals: list[sa.ColumnElement[float]] = [
        sa.func.sum(sa.cast(source.c[name], sa.Double())) for name in counts
    ]
    capped = (sa.cast(sa.case((each > 2**53 - 1, 2**53 - 1), else_=each), sa.BigInteger()) for each in totals)
    sums = sa.select(sa.literal(span), *by, *capped).where(source.c.span.in_(spans)).group_by(*by)
    done = 0
    while True:
        firsts = (sa.select(sa.func.min(source.c.at)).where(source.c.span == each) for each in spans)
        left = [at for first in firsts if (at := db.scalar(first.where(source.c.at >= done))) is not None]
        if not left:
            return
        since, done = done, (min(left) // stretch + 1) * stretch
        rows = sums.where(source.c.at >= since, source.c.at < done)
        db.execute(sa.insert(target).from_select(["span", "at", "account", "key", "model", *counts], rows))


def _add_chargeback() -> None:
    """A request was in one row of usage. Now it is in one of each span from a minute on, or else in one of a second."""
    amounts = ("gpu_ms", "joules", "estimated_joules")
    counts = ("requests", "prompt_tokens", "completion_tokens")
    old = sa.table("usage", *map(sa.column, ("span", "at", "account", "key", "model", *counts)))
    new = op.create_table(
        "usage_by_group",
        sa.Column("span", sa.Integer(), primary_key=True),
        sa.Column("at", sa.BigInteger(), primary_key=True),
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("account", "key", "model")),
        sa.Column("group", sa.Text(), primary_key=True, server_default=""),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in counts),
        *_counts("cached_tokens", *amounts),
        sqlite_with_rowid=False,
    )
    for spans in ([1], [60], [60, 900], [60, 900, 3600]):
        _sum_usage(old, spans, new, spans[-1])
    for span, wider in itertools.pairwise([3600, *(days * 86400 for days in (1, 4, 16, 64, 256))]):
        _sum_usage(new, [span], new, wider)
    op.drop_table("usage")
    op.rename_table("usage_by_group", "usage")
    op.create_table(
        "gpu_time_recorded",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("until", sa.BigInteger(), nullable=False),
        sa.Column("gpus", sa.Integer(), nullable=False),
    )
    op.create_table(
        "gpu_shares",
        sa.Column("minute", sa.BigInteger(), primary_key=True),
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("account", "key", "model", "group")),
        sa.Column("at", sa.BigInteger(), nullable=False),
        *_counts("tokens", *amounts),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "unshared_minutes", sa.Column("minute", sa.BigInteger(), primary_key=True, autoincrement=False)
    )


def upgrade() -> None:
    _add_grants()
    _add_fault_history()
    _add_scripts()
    _add_lending_by_demand()
    _add_signals()
    _add_single_sign_on()
    _add_power_budgets()
    _mark_incidents()
    _add_notifications()
    _say_what_a_grace_keeps()
    _add_bookings_and_restarts()
    _track_changes_to_keys()
    _set_former_holders_apart()
    _add_spending()
    _add_offers()
    _add_listeners()
    _add_groups()
    _date_last_use_of_keys()
    op.add_column("demand", sa.Column("endpoints_down", sa.JSON(none_as_null=True)))
    op.create_table(
        "clock",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("timeline", sa.JSON(none_as_null=True), nullable=False),
    )
    # Last, since the steps above take each request to be in one row of usage.
    _add_chargeback()
