from dataclasses import replace

import pytest
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from llmgw.activities.support import implements
from llmgw.artifacts.transfer import WrongDigest
from llmgw.proto.calls import Call
from llmgw.util.errors import Refused, Unavailable


class Failing:
    @implements(Call("fail", "Fail"))
    async def fail(self, kind):
        raise kind("no")


@pytest.mark.parametrize(
    ("kind", "attempt", "ends"),
    [(Refused, 1, True), (Unavailable, 1000, False), (WrongDigest, 5, False), (WrongDigest, 6, True)],
)
async def test_an_outage_is_waited_for_and_a_damaged_file_is_not(kind, attempt, ends):
    environment = ActivityEnvironment()
    environment.info = replace(environment.info, attempt=attempt)
    with pytest.raises(ApplicationError) as raised:
        await environment.run(Failing().fail, kind)
    assert raised.value.non_retryable == ends
