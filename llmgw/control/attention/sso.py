"""An issuer that cannot be used, and people who are about to lose their access."""

from collections.abc import Iterator

from llmgw.control.attention.problem import Problem
from llmgw.control.attention.snapshot import Snapshot
from llmgw.util.readable import count, few, format_moment


def issuer(seen: Snapshot) -> Iterator[Problem]:
    if seen.issuer_trouble:
        yield Problem(
            kind="sso_failing",
            severity="warning",
            about="server",
            names=["single sign-on"],
            title="cannot use the issuer",
            detail=seen.issuer_trouble,
            advice="check the issuer, and `sso` in server.yaml; sessions, tokens and keys keep working meanwhile",
        )


def _ending(name: str, title: str, logins: list[str], advice: str) -> Problem:
    return Problem(
        kind="sso_access_ending",
        severity="warning",
        about="server",
        names=[name],
        title=title,
        detail=few(logins, 10),
        advice=advice,
    )


def people(seen: Snapshot) -> Iterator[Problem]:
    if logins := seen.refused_in_a_wave:
        yield _ending(
            "refused accounts",
            f"the issuer has refused {count(len(logins), 'account')} among many at once, so their keys last "
            "until `sso.max_age`",
            logins,
            "ask them to sign in again, and remove those who have left with `llmgw ctl accounts remove`",
        )
    if logins := seen.of_other_issuers:
        yield _ending(
            "accounts of a former issuer",
            f"{count(len(logins), 'account')} cannot sign in, and will be suspended",
            logins,
            "name it in `sso.former_issuers` if only its URL has changed, or use `llmgw ctl accounts link` or `unlink`",
        )
    if waiting := seen.not_reminded:
        yield _ending(
            "accounts that must sign in",
            f"{count(len(waiting), 'account')} with keys or tokens will be suspended, the first at "
            f"{format_moment(waiting[0].ends_at)}",
            [each.login for each in waiting],
            "ask them to sign in to the dashboard, or have `sso.remind` in server.yaml do that",
        )
