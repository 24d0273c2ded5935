"""`get` and `apply` against a store, through the text of the file."""

import asyncio

from sqlalchemy import select

from llmgw.cli.ctl.desired import as_text
from llmgw.config import yamlfile
from llmgw.control.actions.catalog import perform
from llmgw.control.actions.invocation import Invocation
from llmgw.control.desired import reading
from llmgw.proto.actions.desired import APPLY_FILE
from llmgw.proto.desired import ApplyFile, ClusterFile
from llmgw.store.tables import metadata
from tests.support.admin import ROOT


def get(state, caller=ROOT):
    with state.store.reading() as db:
        return reading.desired_state(db, state.config, caller)


def apply(state, sections, caller=ROOT, **options):
    file = yamlfile.parse(as_text(sections).encode(), ClusterFile, name="cluster.yaml")
    request = ApplyFile(**dict(file), **options)
    sent = ApplyFile.model_validate(request.model_dump(mode="json", exclude_unset=True))
    return asyncio.run(perform(APPLY_FILE, Invocation(state, caller), sent))


def rows(state):
    """Every row of every table."""
    with state.store.reading() as db:
        return {name: sorted(map(repr, db.execute(select(table)))) for name, table in metadata.tables.items()}
