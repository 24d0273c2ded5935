import time
from types import SimpleNamespace

import pytest

from tests.sso.provider import Provider
from tests.sso.site import PROXIED, Site
from tests.support.admin import URL


@pytest.fixture(scope="session")
def running_provider():
    with Provider().running(URL, PROXIED) as provider:
        yield provider


@pytest.fixture
def provider(running_provider):
    running_provider.reset()
    return running_provider


@pytest.fixture
def site(state, provider):
    return Site(state, provider)


@pytest.fixture
def clock(monkeypatch):
    now, clock = time.time, SimpleNamespace(ahead=0)
    monkeypatch.setattr(time, "time", lambda: now() + clock.ahead)
    return clock
