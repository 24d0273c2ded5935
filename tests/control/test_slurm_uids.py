"""No account's job runs as a user that a machine has of its own."""

import pytest

from llmgw.control.access import accounts
from llmgw.control.slurm import cluster, lines
from llmgw.proto.accounts import NewAccount
from llmgw.proto.slurm import UsersRequest
from llmgw.proto.slurm_node import TakenId
from llmgw.store import slurm
from llmgw.util.errors import Refused
from tests.control.test_slurm import comply, lend, room  # noqa: F401
from tests.control.test_slurm_layout import MACHINES, measured, problems

OTHER = TakenId(number=1000, kind="user", name="ops")


@pytest.fixture(autouse=True)
def ready(db, room):  # noqa: F811
    cluster.set_users(db, "test", UsersRequest(users="llmgw"))
    measured(db, *MACHINES)


def add(db, login, uid=None):
    return accounts.add(db, "test", NewAccount(login=login, uid=uid))


def test_a_uid_that_a_machine_has_given_to_another_is_refused(db):
    measured(db, "b", local_ids=[OTHER])
    with pytest.raises(Refused, match="the user ops on b has the number 1000"):
        add(db, "ben", 1000)
    add(db, "ops", 1000)
    assert lines.why_unfit(db, "b") is None


def test_a_node_with_a_clash_takes_no_job_until_that_has_ended(db, state):
    add(db, "ben", 1000)
    lend(db, state, "a")
    assert comply(db, "a").want == "open"
    measured(db, "a", "b", uid_clashes=[OTHER])
    assert slurm.member(db, "a").posture.want == "closed"
    assert "would run as the user ops" in problems(db, state)["slurm_failed"].detail
    assert "would run as the user ops" in lend(db, state, "b").refused["b"]
    accounts.remove(db, "test", "ben")
    assert (comply(db, "a").want, problems(db, state)) == ("open", {})


def test_an_agent_of_the_first_release_gets_only_uids_of_its_range(db):
    add(db, "ana", 2000)
    measured(db, "b", key_number=None)
    assert "too old for the uid of the account ana" in lines.why_unfit(db, "b")
    with pytest.raises(Refused, match="agents of b are too old"):
        add(db, "ben", 2001)
    assert add(db, "ben").uid == 70000
