import subprocess
from pathlib import Path

import pytest

from llmgw.artifacts import bundle, conda
from llmgw.artifacts.cache import Cache
from tests.support import host_root
from tests.support.hosts import Lab
from tests.support.places import roomy_folder


# First, or `-m "not real"` would choose before the marks are on.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.real)
            # Whichever of them comes first downloads and builds the hosts' system.
            item.add_marker(pytest.mark.timeout(1200))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for lab in Lab.open:
            report.sections += [(f"journal of {host.name}", host.journal()) for host in lab.hosts]
    return report


def pytest_generate_tests(metafunc):
    """Slurm's releases differ in what they print and do, so its tests run on an old one and a new one."""
    if "hosts_root" in metafunc.fixturenames and metafunc.definition.path.name.startswith("test_slurm"):
        systems = [
            pytest.param(host_root.DEBIAN_12, id="debian12"),
            pytest.param(host_root.DEBIAN_13, id="debian13", marks=pytest.mark.long),
        ]
        metafunc.parametrize("hosts_root", systems, indirect=True, scope="module")


@pytest.fixture(scope="session")
def hosts_can_run():
    if reason := host_root.obstacle():
        pytest.skip(reason)


@pytest.fixture(scope="module")
def hosts_root(hosts_can_run, request):
    """Every fixture that makes a lab depends on this one, so that it is made again for each system."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lab, "system", getattr(request, "param", Lab.system))
        yield host_root.prepare(Lab.system)


@pytest.fixture
def lab(hosts_root, tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture(scope="session")
def bundle_folder(hosts_can_run, shared_cache, tmp_path_factory):
    cache = Cache(shared_cache)
    built = bundle.build(cache, conda.host_platform(), lambda _: None)
    with roomy_folder(tmp_path_factory.mktemp("bundle")) as folder:
        subprocess.run(["tar", "-xzf", cache.path(built.blob.sha256), "-C", folder], check=True)
        folder.chmod(0o755)
        yield folder


@pytest.fixture(scope="module")
def unpacked(hosts_root, bundle_folder):
    """A node bundle, for hosts to bind at /bundle."""
    return bundle_folder
