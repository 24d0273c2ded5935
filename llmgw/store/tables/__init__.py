"""The schema. Times are seconds since the epoch. A change here needs a migration."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Table, Text

from llmgw.store.tables import access as access
from llmgw.store.tables import events as events
from llmgw.store.tables import gpu_time as gpu_time
from llmgw.store.tables import groups as groups
from llmgw.store.tables import health as health
from llmgw.store.tables import hearing as hearing
from llmgw.store.tables import lending as lending
from llmgw.store.tables import notify as notify
from llmgw.store.tables import peers as peers
from llmgw.store.tables import power as power
from llmgw.store.tables import restore as restore
from llmgw.store.tables import scripts as scripts
from llmgw.store.tables import servers as servers
from llmgw.store.tables import spending as spending
from llmgw.store.tables import sso as sso
from llmgw.store.tables import theft as theft
from llmgw.store.tables import traffic as traffic
from llmgw.store.tables.base import Json
from llmgw.store.tables.base import metadata as metadata

counters = Table(
    "counters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", BigInteger, nullable=False),
)

operations = Table(
    "operations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("intent", Json),
    Column("generation", BigInteger, nullable=False),
    Column("seen", BigInteger, nullable=False),
    Column("state", Text, nullable=False, index=True),
    Column("step", Text, nullable=False),
    Column("notes", Json, nullable=False),
    Column("question", Json, nullable=False),
    Column("author", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("cancelled", Boolean),
)

signals = Table(
    "signals",
    metadata,
    Column("operation", Text, primary_key=True),
    Column("generation", BigInteger, primary_key=True),
    Column("name", Text, nullable=False),
    Column("input", Json, nullable=False),
)

nodes = Table(
    "nodes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("machine", Json, nullable=False),
    Column("load", Json, nullable=False),
    Column("engines", Json, nullable=False),
    Column("presence", Text, nullable=False, index=True),
    Column("key", Text, nullable=False),
    Column("seen_at", Double, nullable=False),
)

claims = Table(
    "claims",
    metadata,
    Column("node", Text, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("effect", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("author", Text, nullable=False),
    Column("since", Double, nullable=False),
    Column("grace_ends", Double),
    Column("keeps", Text, nullable=False, server_default="all"),
    Column("deadline", Double),
)

labels = Table(
    "labels",
    metadata,
    Column("node", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text),
)

engine_builds = Table(
    "engine_builds",
    metadata,
    Column("node", Text, primary_key=True),
    Column("engine", Text, primary_key=True),
    Column("build", Text, nullable=False),
    Column("author", Text, nullable=False),
    Column("since", Double, nullable=False),
)

holds = Table(
    "holds",
    metadata,
    Column("domain", Text, primary_key=True),
    Column("drain", Boolean, nullable=False),
    Column("reason", Text, nullable=False),
    Column("author", Text, nullable=False),
    Column("since", Double, nullable=False),
    Column("grace", Double, nullable=False),
    Column("keeps", Text, nullable=False, server_default="all"),
    Column("deadline_after", Double),
    Column("relabelled", Json),
    Column("deadline", Double),
)

intent_times = Table(
    "intent_times",
    metadata,
    Column("subject", Text, primary_key=True),
    Column("at", Double, nullable=False),
)

bookings = Table(
    "bookings",
    metadata,
    Column("domain", Text, primary_key=True),
    Column("booking", Json, nullable=False),
)

slurm_settings = Table(
    "slurm_settings",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("settings", Json, nullable=False),
)

slurm_members = Table(
    "slurm_members",
    metadata,
    Column("node", Text, primary_key=True),
    Column("state", Json, nullable=False),
)

slurm_reports = Table(
    "slurm_reports",
    metadata,
    Column("node", Text, primary_key=True),
    Column("report", Json, nullable=False),
)

slurm_schedules = Table(
    "slurm_schedules",
    metadata,
    Column("name", Text, primary_key=True),
    Column("schedule", Json, nullable=False),
)

machines = Table(
    "machines",
    metadata,
    Column("address", Text, primary_key=True),
    Column("login", Json, nullable=False),
    Column("node", Text, index=True),
    Column("boot_id", Text),
)

fabric_names = Table(
    "fabric_names",
    metadata,
    Column("identity", Text, primary_key=True),
    Column("name", Text, nullable=False),
)

models = Table(
    "models",
    metadata,
    Column("name", Text, primary_key=True),
    Column("spec", Json, nullable=False),
    Column("version", Integer, nullable=False),
    Column("previous", Integer),
    Column("may_interrupt", Boolean, nullable=False),
    Column("made_room", Boolean, nullable=False),
    Column("deleted", Boolean, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("placement", Json),
    Column("author", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
)

model_versions = Table(
    "model_versions",
    metadata,
    Column("model", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("spec", Json, nullable=False),
    Column("weights", Json),
    Column("served", Boolean, nullable=False),
)

replicas = Table(
    "replicas",
    metadata,
    Column("id", Text, primary_key=True),
    Column("model", Text, nullable=False, index=True),
    Column("version", Integer, nullable=False),
    Column("profile", Json, nullable=False),
    Column("phase", Text, nullable=False),
    Column("reserved", Boolean, nullable=False),
    Column("detail", Text, nullable=False),
    Column("retry_at", Double),
    Column("answers", Boolean, nullable=False),
    Column("leaving", Text),
    Column("stops_at", Double),
    Column("blocked", Boolean),
    Column("mark", Json),
    Column("created_at", Double, nullable=False),
)

shards = Table(
    "shards",
    metadata,
    Column("replica", Text, primary_key=True),
    Column("rank", Integer, primary_key=True),
    Column("node", Text, nullable=False, index=True),
    Column("gpus", Json, nullable=False),
    Column("status", Json),
)

replica_logs = Table(
    "replica_logs",
    metadata,
    Column("replica", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("kept_at", Double, nullable=False),
    Column("text", Text, nullable=False),
)

grants = Table(
    "grants",
    metadata,
    Column("node", Text, primary_key=True),
    Column("sha256", Text, primary_key=True),
    Column("operation", Text, primary_key=True, index=True),
)

certified_keys = Table(
    "certified_keys",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("role", Text, nullable=False),
    Column("name", Text, nullable=False, index=True),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("revoked_at", Double),
)
