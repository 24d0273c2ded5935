"""A store of a given size, as reports and commands would have filled it."""

import sqlite3
import time
from contextlib import closing

from sqlalchemy import String, func, update

from llmgw.agent.reports import FEATURES
from llmgw.config.server import ServerConfig
from llmgw.control.access import groups, new_accounts
from llmgw.control.slurm import cluster as slurm_cluster
from llmgw.proto.accounts import NewAccount
from llmgw.proto.groups import Group
from llmgw.proto.reports import Gpu, GpuLoad, InstalledEngine, Load
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_node import Hardware, ObservedState, SlurmReport
from llmgw.proto.traffic import Batch, KeyUse
from llmgw.security.tokens import digest
from llmgw.server.state import open_state
from llmgw.store import nodes, slurm, usage
from llmgw.store.tables.traffic import api_keys
from tests.support import stored, tables

GIB = 2**30
SSO = {"issuer": "https://127.0.0.1:1", "client_id": "llmgw", "client_secret": "unused"}


def spec(number, replicas, **more):
    """The models take 1, 2 or 4 GPUs a replica, and together about half of all."""
    profile = {"engine": "llamacpp", "gpus": (1, 2, 4)[number % 3], "memory": "16GiB"}
    return {"name": f"m{number}", "replicas": replicas, "profiles": [profile], **more}


class Site:
    """Racks of 10 nodes with 8 GPUs, in rows of 5 racks. A node comes with 2 replicas, 5 accounts and 5 keys.

    There is a model for every 10 nodes. Each key has been used. Slurm is on, and all accounts are in the group `all`.
    """

    def __init__(self, folder, size, receiver):
        self.size, self.nodes = size, [f"n{number:04}" for number in range(size)]
        self.logins = [f"u{number}" for number in range(5 * size)]
        self.rack = self.nodes[10:20]
        settings = {"state_dir": folder / "state", "notify": [receiver]}
        self.cluster = open_state(ServerConfig(**settings, sso=SSO))
        with self.cluster.store.writing() as db:
            self._add_nodes(db)
            self._add_accounts(db)
            for number in range(size // 10):
                stored.add_model(db, **spec(number, 20))
            assert len(stored.reconcile(db, self.cluster).start) == 2 * size
            stored.serve_all(db)
            self._enable_slurm(db)
        self._saved = sqlite3.connect(":memory:")
        with closing(sqlite3.connect(self.cluster.store.place)) as live:
            live.backup(self._saved)

    def reset(self):
        with closing(sqlite3.connect(self.cluster.store.place)) as live:
            self._saved.backup(live)
            live.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _add_nodes(self, db):
        card = {"name": "H100", "gpu_class": "h100", "memory": 80 * GIB, "power_limit": 700}
        load = Load(gpus=[GpuLoad(index=index, power_draw=90) for index in range(8)])
        engines = {"llamacpp": InstalledEngine(version="9222", supplied=True)}
        for number, id in enumerate(self.nodes):
            place = {
                "site": "s",
                "row": f"w{number // 50}",
                "rack": f"r{number // 10}",
                "pdu": f"p{number // 20}",
            }
            stored.add_node(
                db,
                id,
                address=f"127.1.{number // 250}.{number % 250 + 1}",
                memory=1024 * GIB,
                upgradable=True,
                own_unit=True,
                features=FEATURES,
                gpus=[Gpu(index=index, uuid=f"GPU-{number}-{index}", **card) for index in range(8)],
                labels={f"llmgw.io/{kind}": name for kind, name in place.items()},
            )
            node = nodes.get(db, id)
            nodes.save(db, node.model_copy(update={"load": load, "engines": engines}))

    def _add_accounts(self, db):
        groups.put(db, "admin", Group(name="all"))
        accounts = [NewAccount(login=login, groups=["all"]) for login in self.logins]
        stored.at_once(db, new_accounts.prepare, "admin", accounts)
        keys = tables.add_keys(db, len(self.logins))
        number = func.substr(api_keys.c.name, func.instr(api_keys.c.name, "-") + 1, type_=String)
        db.execute(update(api_keys).values(account="u" + number, name="key", group="all"))
        counts = {"requests": 1, "prompt_tokens": 100, "completion_tokens": 100}
        used = [
            KeyUse(key=digest(key), model=f"m{n % (self.size // 10)}", **counts) for n, key in enumerate(keys)
        ]
        usage.add(db, [Batch(sender="gateway", number=1, at=time.time(), usage=used)])

    def _enable_slurm(self, db):
        slurm_cluster.enable(db, "admin", EnableRequest(controller=self.nodes[0], all_nodes=True))
        slurm.configure(db, users="llmgw")
        for id in self.nodes:
            hardware = Hardware(hostname=id, cpus=64, memory_mib=2**20, version="24.11.5", cgroups=True)
            seen = ObservedState(connected=True, jobs=0)
            report = SlurmReport(hardware=hardware, packaging="deb", key_number=0, tenancy=seen)
            slurm.save_report(db, id, report)
