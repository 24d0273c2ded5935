"""From `containers on` to `ready`, with the real download, cache, orders and grants. Machines only report."""

import asyncio
import dataclasses
import hashlib

import pytest
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from llmgw.activities.control.slurm import FETCH_ATTEMPTS, Slurm
from llmgw.artifacts import conda, containers
from llmgw.control.slurm import cluster, convergence, status
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.slurm import ContainersRequest, EnableRequest
from llmgw.store import operations
from llmgw.util.errors import BadInput
from tests.control.test_slurm import report
from tests.support.github import StandInGitHub
from tests.support.slurm_site import publish_containers
from tests.support.slurm_steps import advance_slurm
from tests.support.stored import add_node


class Site:
    def __init__(self, state, github, given):
        self.state, self.github, self.given = state, github, given
        config = state.config.model_copy(update={"github": github.url})
        self.activities = Slurm(dataclasses.replace(state, config=config))

    def do(self, command, *arguments):
        with self.state.store.writing() as db:
            return command(db, *arguments)

    def turn_on(self, digests):
        self.do(cluster.set_containers, "test", ContainersRequest(on=True, digests=digests))

    def round(self):
        """One of `SlurmCluster`. Gives what a follower and the status say after it."""
        run = ActivityEnvironment().run
        intent = self.do(advance_slurm, self.state.cache)
        if intent.needs_files:
            asyncio.run(run(self.activities.fetch_containers, intent))
        self.do(convergence.grant_files)
        for node in intent.behind:
            self.do(self.converge, node)
        return self.do(status.of_cluster)[0], self.do(status.status).containers

    def converge(self, db, node):
        told = ClusterSnapshot.read(db).desired_setup(node)
        files = told.containers
        for blob in (files.enroot, files.enroot_caps, files.pyxis) if files else ():
            assert operations.granted(db, node, blob.sha256)
            content = self.state.cache.path(blob.sha256).read_bytes()
            assert hashlib.sha256(content).hexdigest() == self.given[blob.name]
        report(db, node, applied=told.digest, packaging="deb", containers=bool(files))

    def settle(self):
        for _ in range(8):
            if (seen := self.round())[0] != "running":
                return seen
        return seen


@pytest.fixture
def site(state, tmp_path):
    with StandInGitHub(tmp_path / "github") as github:
        site = Site(state, github, publish_containers(github.folder, tmp_path))
        with state.store.writing() as db:
            for name in ("head", "a"):
                add_node(db, name, platform=conda.host_platform())
            cluster.enable(db, "test", EnableRequest(controller="head", nodes=["a"]))
        assert site.settle() == ("done", "off")
        yield site


def test_a_wrong_digest_fails_the_command_and_the_right_one_leads_to_ready(site):
    wrong = site.given | {containers.PYXIS: "ab" * 32}
    site.turn_on(wrong)
    assert site.settle() == ("failed", "installing")
    site.turn_on(site.given)
    site.do(convergence.keep_files, f"{conda.host_platform()}/deb", wrong, "a late error")
    assert site.do(status.of_cluster)[0] == "running"
    assert site.settle() == ("done", "ready")
    assert site.do(ClusterSnapshot.read).desired_setup("a").layout.pyxis


def test_files_that_have_left_the_cache_are_fetched_again(site):
    site.turn_on(site.given)
    site.settle()
    (lost := site.state.cache.path(site.given[containers.PYXIS])).unlink()
    assert (site.settle(), lost.exists()) == (("done", "ready"), True)


def test_a_prefetched_cache_needs_no_internet(site):
    with pytest.raises(BadInput, match="enroot_"):
        containers.kinds({containers.PYXIS: site.given[containers.PYXIS]})
    for platform, family in containers.kinds(site.given):
        containers.fetch(site.state.cache, site.github.url, platform, family, site.given, lambda _: None)
    site.github.status = 503
    site.turn_on(site.given)
    assert site.settle() == ("done", "ready")


def test_a_download_that_fails_for_a_moment_is_tried_again_and_fails_no_command(site):
    site.github.status = 503
    site.turn_on(site.given)
    with pytest.raises(ApplicationError) as raised:
        site.round()
    assert (raised.value.non_retryable, site.do(status.of_cluster)[0]) == (False, "running")

    last = ActivityEnvironment()
    last.info = dataclasses.replace(last.info, attempt=FETCH_ATTEMPTS)
    asyncio.run(last.run(site.activities.fetch_containers, site.do(advance_slurm)))
    assert (site.do(status.of_cluster)[0], site.do(advance_slurm).files_failed) == ("failed", False)
    site.github.status = None
    assert site.settle() == ("done", "ready")
