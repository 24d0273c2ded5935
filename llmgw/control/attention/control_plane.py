"""Temporal, certificates that are about to end, and receivers of notifications."""

from collections.abc import Iterator

from llmgw.control.attention.problem import Problem
from llmgw.control.attention.snapshot import Snapshot
from llmgw.util.readable import format_moment

LONGEST_NOTICE = 7 * 86400.0
AUTHORITY_NOTICE = 90 * 86400.0


def temporal(seen: Snapshot) -> Iterator[Problem]:
    if seen.temporal_is_away:
        yield Problem(
            kind="temporal_away",
            severity="critical",
            about="server",
            names=["Temporal"],
            title="does not answer",
            detail="engines keep serving and commands are stored, but no replica is started, moved or replaced",
            advice="see the server's log; all goes on by itself once Temporal is back",
        )


def receivers(seen: Snapshot) -> Iterator[Problem]:
    for name, error in seen.failing_receivers.items():
        yield Problem(
            kind="notify_failing",
            severity="warning",
            about="server",
            names=[name],
            title="takes no notifications",
            detail=error,
            advice="check its URL under `notify` in server.yaml, and run `llmgw ctl notify test`",
        )


def certificates(seen: Snapshot) -> Iterator[Problem]:
    """A certificate is renewed half way through its life, so one in its last quarter has missed that."""
    notice = min(seen.certificate_life / 4, LONGEST_NOTICE)
    for role, ends in seen.certificates.items():
        late = sorted(name for name, end in ends.items() if end - seen.now < notice)
        if late:
            yield Problem(
                kind="certificate_not_renewed",
                severity="warning",
                about="server",
                names=late,
                title=f"{role} certificate not renewed",
                detail=f"it is valid until {format_moment(min(ends[name] for name in late))}",
                advice="check that its holder runs, and reaches the server",
            )
    if seen.authority_ends - seen.now < AUTHORITY_NOTICE:
        yield Problem(
            kind="authority_ending",
            severity="critical",
            about="server",
            names=["certificate authority"],
            title=f"ends at {format_moment(seen.authority_ends)}",
            detail="no node or gateway can connect after that",
            advice="set up a new cluster, and add the nodes to it",
        )
