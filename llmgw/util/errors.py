"""Errors meant for people. Their text names the cause and the fix, and is shown with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class LlmgwError(Exception):
    """The base of all errors that are shown to people.

    Catch this only to show or to log it. Code that decides whether to try again names one of its two kinds.
    """

    exit_status = 1
    http_status = 500


class Refused(LlmgwError):
    """The request was understood and cannot be done. Trying again unchanged will not help."""

    http_status = 409


class BadInput(Refused):
    """Bad usage or a bad file."""

    exit_status = 2
    http_status = 400


class Forbidden(Refused):
    """The caller may not do this."""

    http_status = 403


class NotFound(Refused):
    """What the request names does not exist."""

    http_status = 404


class NeedsConsent(Refused):
    """The request would interrupt service. Nothing was changed, and with consent it goes through."""

    http_status = 428


class Unavailable(LlmgwError):
    """Something that is needed does not answer. Trying again later may help."""

    http_status = 503


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """A clause to append to an error, or nothing when no known name is near."""
    near = get_close_matches(given, sorted(known), n=3, cutoff=0.6)
    return f" (did you mean {' or '.join(near)}?)" if near else ""
