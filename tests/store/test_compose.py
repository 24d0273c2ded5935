"""No Docker engine runs in tests, so the file is checked by Compose, and its SQL by a real PostgreSQL."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from llmgw.server.embedded import process
from llmgw.store.database import Store
from tests.support import debian
from tests.support.places import CHECKOUT
from tests.support.postgres import PASSWORD

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def services():
    debian.install("docker-compose", unless=lambda: shutil.which("docker-compose"))
    command = ["docker-compose", "-f", CHECKOUT / "docker-compose.temporal.yml", "config"]
    done = subprocess.run(
        command, env=os.environ | {"LLMGW_POSTGRES_PASSWORD": "pw"}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return yaml.safe_load(done.stdout)["services"]


def test_every_port_is_published_on_loopback_only(services):
    def published(port):
        return (
            port.removesuffix("/tcp")
            if isinstance(port, str)
            else "{host_ip}:{published}:{target}".format(**port)
        )

    ports = {name: list(map(published, each["ports"])) for name, each in services.items() if "ports" in each}
    assert ports == {
        "postgres": ["127.0.0.1:5432:5432"],
        "temporal": ["127.0.0.1:7233:7233"],
        "ui": ["127.0.0.1:8233:8080"],
    }
    assert not [name for name, service in services.items() if "network_mode" in service]


def test_every_image_is_official_and_pinned_and_every_mounted_file_is_there(services):
    for service in services.values():
        assert re.fullmatch(r"postgres:\d+\.\d+-\w+|temporalio/[a-z-]+:\d+\.\d+\.\d+", service["image"])
    assert len({services[name]["image"].split(":")[1] for name in ("schema", "temporal", "namespace")}) == 1
    volumes = [volume for service in services.values() for volume in service.get("volumes", [])]
    sources = [Path(each.split(":")[0] if isinstance(each, str) else each["source"]) for each in volumes]
    assert [source.is_file() for source in sources if source.is_absolute()] == [True, True]


def test_temporal_gets_shards_and_limits_for_a_large_fleet(services):
    assert int(services["temporal"]["environment"]["NUM_HISTORY_SHARDS"]) == 512
    settings = yaml.safe_load((CHECKOUT / "deploy/temporal/settings.yaml").read_text())
    limits = [name for name in process._SETTINGS if name.lower().endswith((".rps", "namespacerps", "count"))]
    assert len(limits) == 5
    assert {name: settings[name][0]["value"] for name in limits} == {
        name: process._SETTINGS[name] for name in limits
    }


def test_its_sql_makes_a_database_that_the_store_opens(postgres):
    script = (CHECKOUT / "deploy/temporal/databases.sql").read_text()
    # This PostgreSQL has a role llmgw already.
    subprocess.run(
        [
            postgres.programs / "psql",
            "--no-psqlrc",
            "-v",
            "ON_ERROR_STOP=1",
            postgres.url("postgres", "postgres"),
        ],
        input=script.replace("llmgw", "composed").encode(),
        env={"POSTGRES_PASSWORD": PASSWORD},
        check=True,
    )
    Store(postgres.url("composed", "composed")).close()
    owners = postgres.sql(
        "SELECT datname::text FROM pg_database WHERE datdba = 'temporal'::regrole ORDER BY 1"
    )
    assert owners == [("temporal",), ("temporal_visibility",)]
