import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from llmgw.proto import units
from llmgw.proto.units import parse_duration, parse_power, parse_size
from llmgw.util import readable


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_duration, "90s", 90),
        (parse_duration, "1h30m", 5400),
        (parse_duration, " 1h 30 min ", 5400),
        (parse_duration, "300ms", 0.3),
        (parse_duration, ".5d", 43200),
        (parse_duration, 2.5, 2.5),
        (parse_size, "80GiB", 80 * 2**30),
        (parse_size, "80 GB", 80 * 10**9),
        (parse_size, "1.5Gi", 3 * 2**29),
        (parse_size, "80\xa0gb", 80 * 10**9),
        (parse_power, "17.3 kW", 17300),
        (parse_power, "1.1MW", 1_100_000),
    ],
)
def test_an_amount_with_a_unit_is_read_exactly(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "value", "message"),
    [
        (parse_duration, "90", "needs a unit, such as 90s"),
        (parse_size, "0.5", "needs a unit, such as 80GiB"),
        (parse_duration, "-5s", "negative"),
        (parse_duration, "1h30", "not a duration"),
        (parse_duration, "1m1m", "not a duration"),
        (parse_duration, "1M", "not a duration"),
        (parse_duration, "999999d", "100 years"),
        (parse_duration, float("nan"), "between 0"),
        (parse_duration, float("inf"), "between 0"),
        (parse_duration, True, "a number and a unit"),
        (parse_size, -1, "between 0"),
        (parse_size, "80G", "not a size"),
        (parse_size, "9" * 5000 + "B", "not a size"),
        (parse_power, "1,5 kW", "not a power"),
        (parse_power, "5mW", "not a power"),
        (parse_power, "", "not a power"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unclear_or_absurd_amount_is_refused(parse, value, message):
    with pytest.raises(ValueError, match=message):
        parse(value)


TRIPLE = TypeAdapter(tuple[units.Duration, units.Size, units.Power])


@given(
    st.floats(0, 3e9),
    st.integers(0, 2**60) | st.integers(0, 2**20).map(lambda n: n << 20),
    st.floats(0, 1e10),
)
def test_json_gives_back_the_same_amounts(seconds, size, watts):
    amounts = TRIPLE.validate_python((seconds, size, watts))
    assert TRIPLE.validate_json(TRIPLE.dump_json(amounts)) == (seconds, size, watts)


def test_amounts_are_rounded_for_people():
    durations = [0, 0.25, 0.9999, 1.54, 59.7, 90, 5400, 30 * 86400]
    assert " ".join(map(readable.format_duration, durations)) == "0s 250ms 1s 1.5s 1m 1m30s 1h30m 30d"
    assert list(map(readable.format_size, [0, 1536, 2**20 - 1, 80 * 2**30])) == [
        "0 B",
        "1.5 KiB",
        "1 MiB",
        "80 GiB",
    ]
    assert list(map(readable.format_power, [700, 17300])) == ["700 W", "17.3 kW"]
