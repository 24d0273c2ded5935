"""Sick GPUs."""

import time

from sqlalchemy import Connection

from llmgw.control.actions.invocation import Invocation, writes
from llmgw.control.health import accepting, repairs
from llmgw.proto.actions import health as declared
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.maintenance import SomeNodes
from llmgw.proto.slurm import Started
from llmgw.util.readable import few


@writes(declared.REPAIR)
def repair(db: Connection, call: Invocation, request: declared.RepairNodes) -> Answer[Started]:
    terms = time.time(), request.grace, request.deadline
    started = [repairs.begin(db, call.config, call.author, id, *terms) for id in request.nodes]
    summary = f"{'Would repair' if call.dry else 'Repairing'} {few(request.nodes, 12)}."
    return Answer(result=Started(operations=started), summary=summary, operations=started)


@writes(declared.ACCEPT_GPUS)
def accept_gpus(db: Connection, call: Invocation, request: SomeNodes) -> Answer[Started]:
    started = [accepting.accept(db, call.author, id) for id in request.nodes]
    summary = f"{'Would accept' if call.dry else 'Accepting'} the GPUs of {few(request.nodes, 12)}."
    return Answer(result=Started(operations=started), summary=summary, operations=started)
