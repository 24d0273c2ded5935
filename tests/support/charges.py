"""Puts usage and GPU time into a store, as gateways and the server's meter would."""

from llmgw.control.access import accounts, groups, keys
from llmgw.control.usage import chargeback, holdings
from llmgw.proto import fleet
from llmgw.proto.accounts import NewAccount
from llmgw.proto.facility import Estimates
from llmgw.proto.groups import Group
from llmgw.proto.keys import KeyRequest
from llmgw.proto.models import Profile
from llmgw.proto.reports import Gpu, GpuLoad, Load
from llmgw.proto.traffic import Batch, KeyUse
from llmgw.security.tokens import digest
from llmgw.store import accounts as stored_accounts
from llmgw.store import gpu_time, nodes, replicas, usage
from tests.support.stored import add_node

GIB = 2**30


def add_member(db, login, group):
    """Gives the digest of a new key of theirs."""
    if group:
        groups.put(db, "admin", Group(name=group))
    if not stored_accounts.get(db, login):
        accounts.add(db, "admin", NewAccount(login=login))
    groups.set_memberships(db, "admin", login, [group] if group else [])
    return digest(keys.create(db, "admin", KeyRequest(name=f"of-{login}", account=login), admin=True).key)


def add_gpu_node(db, id, draws, power=None, **machine):
    """It has a GPU of 80 GiB and 500 W for each of `draws`. None is one that reports no draw."""
    add_node(
        db, id, gpus=[Gpu(index=n, memory=80 * GIB, power_limit=500) for n in range(len(draws))], **machine
    )
    gpus = [GpuLoad(index=index, power_draw=watts) for index, watts in enumerate(draws)]
    nodes.heard(db, {}, {id: Load(gpus=gpus, power=power)})


def place(db, model, gpus_by_node, **profile):
    shards = tuple(fleet.Shard(node, tuple(gpus)) for node, gpus in gpus_by_node.items())
    return replicas.reserve(db, fleet.Start(model, 1, Profile(**profile), shards))


def use(db, key, at, tokens, model="m", seconds=0):
    used = KeyUse(
        key=key, model=model, requests=1, prompt_tokens=tokens, completion_tokens=0, seconds=seconds
    )
    usage.add(db, [Batch(sender="g", number=1, at=at, usage=[used])])


def meter(db, *moments):
    held = holdings.present(db, Estimates())
    for moment in moments:
        while gpu_time.record(db, held, moment):
            pass
    while gpu_time.share_out(db):
        pass


def gpu_seconds(db, *period, by="group", **equal):
    rows = chargeback.report(db, by, *period, **equal)
    return {row[by]: round(row["gpu_hours"] * 3600, 3) for row in rows if row["gpu_hours"]}
