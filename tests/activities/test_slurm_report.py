from llmgw.activities.node.slurm import _sendable
from llmgw.agent.ledger import LedgerState
from llmgw.proto.slurm_node import ObservedState, SlurmReport


def test_a_fresh_ledgers_desired_state_can_be_reported():
    report = SlurmReport(tenancy=ObservedState(number=LedgerState().slurm.posture.number))
    assert _sendable(report) == report


def test_a_bad_field_costs_the_report_on_slurm_and_not_the_nodes_whole_report():
    bad = SlurmReport().model_copy(update={"daemons": {"slurmd": "not a token"}})
    assert "cannot be sent" in _sendable(bad).error
