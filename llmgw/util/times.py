"""Times as an operator writes them."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

from llmgw.util.errors import BadInput, did_you_mean

_FORM = "2027-03-01T14:00+01:00, '2027-03-01 14:00 Europe/Berlin' or +2h"
_WRITTEN = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.+Z-]*)(?: +(\S+))?", re.ASCII)


def check_period(since: float | None, until: float | None) -> None:
    if since is not None and until is not None and since > until:
        raise BadInput("--since is later than --until; swap them")


def time_zone(name: str) -> ZoneInfo:
    if name not in (zones := available_timezones()):
        near = did_you_mean(name, zones) or did_you_mean(f"Europe/{name}", zones)
        raise BadInput(f"{name!r} is not a time zone{near}; write it as in Europe/Berlin or UTC")
    return ZoneInfo(name)


def zoned(text: str, zone: str | None = None) -> float:
    """Seconds since the epoch. `zone` is for a text that has neither an offset nor a zone of its own."""
    match = _WRITTEN.fullmatch(text.strip())
    try:
        written = datetime.fromisoformat(match[1] if match else "")
    except ValueError:
        raise BadInput(f"{text[:60]!r} is not a date and time; write it as in {_FORM}") from None
    own_zone = match[2] if match else None
    if written.tzinfo:
        if own_zone and written.astimezone(time_zone(own_zone)).utcoffset() != written.utcoffset():
            raise BadInput(f"{text[:60]!r} has an offset that {own_zone} does not have then; give only one")
        return written.timestamp()
    if not (name := own_zone or zone):
        raise BadInput(f"{text[:60]!r} has no time zone; give --tz, or write it as in {_FORM}")
    first, second = (written.replace(tzinfo=time_zone(name), fold=fold) for fold in (0, 1))
    if first.timestamp() < second.timestamp():
        both = " or ".join(each.isoformat(timespec="minutes") for each in (first, second))
        raise BadInput(f"{text[:60]!r} comes twice in {name}, as the clocks go back; write {both}")
    if first.timestamp() > second.timestamp():
        raise BadInput(
            f"{text[:60]!r} does not come in {name}, as the clocks go forward; choose another time"
        )
    return first.timestamp()
