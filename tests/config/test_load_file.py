import csv
import io
from datetime import UTC, datetime, timedelta, timezone

import pytest

from llmgw.config import load_file
from llmgw.proto.slurm_auto import RecordedLoad
from llmgw.proto.traffic import LoadHistory
from llmgw.util.errors import BadInput

MOMENTS = [datetime(2026, 3, 2, 23, 50, tzinfo=UTC) + timedelta(minutes=10 * n) for n in range(3)]
TIMES = [each.timestamp() for each in MOMENTS]
LOAD = RecordedLoad(times=TIMES, models={"chat": [12.5, 0, 7], "coder": [1200, 987, 3]})
HEADER = "time,chat,coder\n"
ROWS = ["2026-03-02T23:50:00Z,12.5,1200\n", "2026-03-03T00:00:00Z,0,987\n", "2026-03-03T00:10:00Z,7,3\n"]
CLEAN = HEADER + "".join(ROWS)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(content, models=("chat", "coder"), **more):
    content = content.encode() if isinstance(content, str) else content
    return load_file.parse(content, models, name="load.csv", **more)


def timed(*stamps):
    return HEADER + "".join(f'"{at}",{row.partition(",")[2]}' for at, row in zip(stamps, ROWS, strict=False))


SAVED = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200"),
    "thousands spaces": GERMAN.replace("1200", "1\u202f200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "quoted decimal comma": CLEAN.replace("12.5", '"12,5"'),
    "exponent": CLEAN.replace("1200", "1.20E+03"),
    "sep": "sep=;\r\n" + GERMAN,
    "quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "blank lines and columns": "\n,,\n" + CLEAN.replace(",", ",,").replace("\n", ",\n\n"),
    "title": "Load of March\nDate,2026-03-04\n\n" + CLEAN,
    "comment": CLEAN + "# checked, twice\n",
    "capitals": CLEAN.replace(HEADER, " Time (UTC) ,Chat,CODER\n"),
    "row numbers": "," + HEADER + "".join(f"#{n},{row}" for n, row in enumerate(ROWS)),
    "out of order": HEADER + ROWS[2] + ROWS[0] + ROWS[1],
    "joined": HEADER + ROWS[0] + ROWS[1] + "\ufeff" + HEADER + ROWS[1] + ROWS[2],
    "date apart": "date," + CLEAN.replace("T", ","),
    "epoch": timed(*map(int, TIMES)),
    "milliseconds": timed(*(int(at * 1000) for at in TIMES)),
    "day numbers": timed("46083.99306", "46084", "46084.00694"),
    "midnight as a date": timed("2026-03-02 23:50", "2026-03-03", "2026-03-03 00:10"),
    "offset": timed(
        *(at.astimezone(timezone(-timedelta(hours=3, minutes=30))).isoformat() for at in MOMENTS)
    ),
} | {
    shape: timed(*(at.strftime(shape) for at in MOMENTS))
    for shape in (
        "%-m/%-d/%Y %-H:%M",
        "%-m/%-d/%y %-I:%M\u202f%p",
        "%d/%m/%Y %H:%M:%S",
        "%d.%m.%Y %H:%M",
        "%Y/%-m/%-d %-H:%M",
        "%d-%b-%y %H:%M",
        "%A, %B %-d, %Y %I:%M:%S %p",
        "%Y-%m-%d %H:%M:%S.000 UTC",
    )
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_a_spreadsheet_saves_it_is_read_as_the_clean_one(form):
    assert read(SAVED[form]) == (LOAD, [])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            timed("03/02/2026 10:00", "03/02/2026 10:10"),
            "line 2: .* may be on 3 February 2026 or 2 March 2026",
        ),
        (
            timed("01/02/2026", "02/02/2026", "03/02/2026"),
            "line 2: .* may be on 2 January 2026 or 1 February",
        ),
        (timed("13/03/2026", "03/14/2026"), "line 3: .* another order"),
        (timed("2026-02-30 10:00"), "line 2: .* not a date and a time"),
        (timed("2026-03-02 13:00 PM"), "line 2: .* not a date and a time"),
        (timed("2026-03-02 10:00 CET"), "line 2: .* not a date and a time"),
        (timed("10:00", "10:10"), "line 2: '10:00' is not a date and a time"),
        (timed("2026-03-02 10:00+01:00", "2026-03-02 10:10"), "line 3: .* no offset"),
        (timed("2026-03-02", "2026-03-02"), "line 3: .* also on line 2, with another load"),
        (timed("2026-03-02", "2062-03-02"), "line 3: .* at most 93 days"),
        (timed("2026-03-02", "####"), "line 3: '####' is not a date"),
        (timed("2026-03-02", ""), "line 3: the row has no time"),
        (timed("1.77E+09", "1.78E+09"), "line 2: .* lost its last digits"),
        (timed("43200", "43800"), "line 2: '43200' is neither a date nor seconds since 1970"),
        (timed("46083.99", "46084.01"), "line 2: .* neither a date"),
        (CLEAN.replace("12.5", '"1,250"'), "line 2: '1,250' may be 1.25 or 1250"),
        (CLEAN.replace("12.5", "1.250"), "line 2: '1.250' may be 1.25 or 1250"),
        (GERMAN.replace("12,5", "1.250"), "line 2: '1.250' may be 1.25 or 1250"),
        (GERMAN.replace("987", "9.5"), "line 2: '12,5' has another decimal mark than '9.5' on line 3"),
        (CLEAN.replace("1200", "1,200"), "line 2: '200' is in column 4, which has no name"),
        (CLEAN.replace("987", ""), "line 3: coder has no value"),
        (CLEAN.removesuffix(",3\n"), "line 4: coder has no value"),
        ("sep=,\n" + CLEAN.replace("987", "NaN"), "line 4: 'NaN' is not a number"),
        (CLEAN.replace("987", "-1"), "line 3: coder has '-1'"),
        (CLEAN.replace("987", "1e999"), "line 3: coder has '1e999'"),
        (CLEAN.replace("987", '"987'), "line 3: .* quote that is not closed"),
        (CLEAN.replace("coder", "chat"), "line 1: two columns are named 'chat'"),
        (CLEAN.replace("coder", "codr"), r"line 1: the column 'codr' names no model .*did you mean coder"),
        (CLEAN.replace("coder", "cöder").encode("cp1252"), "save it as CSV UTF-8"),
        ("".join(ROWS), "no column is named `time`; .* `time,chat,coder`"),
        (HEADER, "line 1: no rows"),
        (HEADER + ROWS[0], "1 row of load"),
        (b"PK\x03\x04\x14\x00", "a workbook"),
        (bytes(range(256)), "no column is named `time`"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_cannot_be_read_for_sure_is_refused_with_its_line_and_cause(content, said):
    with pytest.raises(BadInput, match=f"^load.csv.*{said}"):
        read(content)


def test_three_decimals_between_commas_are_decimals():
    assert read("time,chat\n2026-03-02,1.125\n2026-03-03,120.000\n", ["chat"]).load.models == {
        "chat": [1.125, 120]
    }


def test_a_column_of_no_model_is_left_out_and_a_model_with_no_column_is_idle():
    load, (warning,) = read(CLEAN, ["chat"])
    assert load.models == {"chat": [12.5, 0, 7]} and "'coder' names no model" in warning
    assert read(CLEAN, ["chat", "new"], ignored=["coder"]) == (
        RecordedLoad(times=TIMES, models={"chat": [12.5, 0, 7], "new": [0, 0, 0]}),
        ["there is no column for new, so it gets no requests"],
    )


def test_what_is_written_is_safe_in_a_spreadsheet_and_is_read_back_without_its_unknown_minutes():
    names = ["=1+1", "'=1+1", "a;@b", 'x,"y"', "time", "-rf", "模型"]
    models = {name: [number, None, 0] for number, name in enumerate(names)}
    text = load_file.dump(LoadHistory(times=[int(at) for at in TIMES], models=models))
    for separator in ",;":
        cells = next(csv.reader(io.StringIO(text), delimiter=separator))
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
    load, (warning,) = read(text, names)
    assert load == RecordedLoad(times=TIMES[::2], models={name: each[::2] for name, each in models.items()})
    assert "unknown in 1 row" in warning and "20m apart" in warning


def test_rows_that_are_missing_are_warned_of_as_empty_ones_are():
    def warnings(*minutes):
        return read(
            "time,chat\n" + "".join(f"{TIMES[0] + 60 * n:.0f},1\n" for n in minutes), ["chat"]
        ).warnings

    assert warnings(0, 1, 2, 4, 5) == warnings(0, 180, 181, 240) == []
    (warning,) = warnings(0, 1, 2, 10082, 10083)
    assert "missing in 1 place" in warning and "7d, after line 4" in warning
