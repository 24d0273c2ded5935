from llmgw.proto.calls import Outcome, replica_ref
from llmgw.store import generations, operations

REF = replica_ref("r1")


def test_an_intent_stays_unseen_until_its_workflow_acknowledges_it(db):
    operations.request(db, REF)
    assert [each.id for each in operations.unseen(db)] == [REF.id]
    operations.acknowledge(db, REF.id)
    assert operations.unseen(db) == []


def test_a_workflow_cannot_finish_over_a_newer_intent(db):
    operations.request(db, REF)
    seen = operations.acknowledge(db, REF.id)
    operations.request(db, REF)
    assert not operations.finish(db, Outcome(id=REF.id, generation=seen, step="done"))
    assert operations.get(db, REF.id).state == "running"


def test_only_a_request_opens_an_ended_operation_again_and_its_grants_end_with_it(db):
    operations.request(db, REF)
    operations.grant(db, REF.id, ["n1"], {"abc"})
    assert (operations.granted(db, "n1", "abc"), operations.granted(db, "n2", "abc")) == (True, False)
    assert operations.finish(
        db, Outcome(id=REF.id, generation=operations.acknowledge(db, REF.id), step="done")
    )
    assert not operations.granted(db, "n1", "abc")
    generations.wake(db, [REF.id])
    assert operations.unseen(db) == []
    operations.request(db, REF)
    assert [each.id for each in operations.unseen(db)] == [REF.id]
