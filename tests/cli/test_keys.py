import time

import pytest

from llmgw.cli.moments import moment
from llmgw.proto.keys import Allowance, KeyRequest, NewKey
from llmgw.util.errors import BadInput


def test_limits_are_sent_as_typed(api, llmgw):
    api.on_action("POST /keys", NewKey(name="app", key="sk-1"), warnings=["There is no model 'b' yet."])
    api.on_action("POST /key-allowances", Allowance(account="*", rpm=5, expires="30d"))
    flags = [
        "--models",
        "a, b",
        "--models",
        "c",
        "--rpm",
        1,
        "--tpm",
        2,
        "--concurrent",
        3,
        "--expires",
        "30d",
    ]
    limits = {"models": ["a", "b", "c"], "rpm": 1, "tpm": 2, "concurrent": 3, "expires": 30 * 86400}
    assert "no model 'b'" in llmgw("ctl", "keys", "create", "app", "--account", "ann", *flags).stderr
    assert llmgw("ctl", "keys", "allow", "--everyone", *flags).returncode == 0
    assert KeyRequest(**api.bodies[0]) == KeyRequest(name="app", account="ann", **limits)
    assert Allowance(**api.bodies[1]) == Allowance(account="*", **limits)


@pytest.mark.parametrize("flags", [("--models", ""), ("--expires", "2020-01-01"), ("--expires", "30")])
def test_a_slip_in_a_limit_makes_no_key(api, llmgw, flags):
    done = llmgw("ctl", "keys", "create", "app", *flags)
    assert (done.returncode, api.bodies) == (2, [])
    assert flags[0] in done.stderr


def test_a_time_is_a_date_a_duration_or_seconds_since_the_epoch(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1772373600.0)
    for text in ("2026-03-01T12:00Z", "2026-03-01 14:00+02:00", "1772366400", "2h"):
        assert moment("--since", text) == 1772366400
    with pytest.raises(BadInput, match="--since: '01/02/2026'"):
        moment("--since", "01/02/2026")
