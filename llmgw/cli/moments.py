"""Times as people type them."""

import re
import time
from contextlib import suppress
from datetime import datetime, timedelta

from llmgw.util.errors import BadInput


def _time_of_day(hour: int, minute: int, second: int = 0) -> float:
    """The last such time. It may be within the next hour, so that a period can end a little after now."""
    latest = datetime.now() + timedelta(hours=1)
    found = latest.replace(hour=hour, minute=minute, second=second, microsecond=0)
    return (found if found <= latest else found - timedelta(days=1)).timestamp()


def moment(flag: str, text: str | None) -> float | None:
    """Seconds since the epoch. A date or time with no offset is this machine's."""
    if text is None:
        return None
    from llmgw.proto.units import parse_duration

    text = text.strip()
    if text == "now":
        return time.time()
    # First, since `fromisoformat` would read some of these as a date in the 1700s.
    if re.fullmatch(r"[0-9]{9,11}(\.[0-9]+)?", text):
        return float(text)
    if re.fullmatch(r"[0-9]{1,2}(:[0-9]{2}){1,2}", text):
        with suppress(ValueError):
            return _time_of_day(*map(int, text.split(":")))
    with suppress(ValueError, OverflowError, OSError):
        return max(0.0, datetime.fromisoformat(text).timestamp())
    with suppress(ValueError):
        return max(0.0, time.time() - parse_duration(text))
    raise BadInput(f"{flag}: {text[:40]!r} is not a time; write how long ago, as 2h, or as 2026-03-01T14:00")
