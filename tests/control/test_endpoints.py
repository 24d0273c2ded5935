"""What the gateways say of a model's endpoints, as its state shows it."""

from llmgw.control.models import changes
from llmgw.control.models.model_status import model_views
from llmgw.control.usage import traffic
from llmgw.proto.models import ModelSpec
from llmgw.proto.traffic import TrafficReport
from llmgw.store.demand import SILENT_AFTER
from tests.support.stored import at_once

A, B = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"


def test_a_model_is_failed_only_while_all_of_its_endpoints_are_down(db):
    def report(sender, at, *down):
        said = TrafficReport(sender=sender, endpoints_down={"far": dict.fromkeys(down, "it answered 502")})
        traffic.take(db, "gateway", said, at)
        (model,) = model_views(db)
        return model.state, model.endpoints_down

    at_once(db, changes.prepare_model, "test", ModelSpec(name="far", endpoints=[A, B]), None)
    assert report("one", 100, A, "http://127.0.0.1:3/v1") == ("serving", [A])
    assert report("two", 101, B) == ("failed", [A, B])
    assert report("two", 102) == ("serving", [A])
    # The first worker has ended, and its word no longer counts.
    assert report("two", 101 + SILENT_AFTER) == ("serving", [])
