import pytest

from llmgw.proto.upgrades import NodeUpgrade, UpgradeView
from tests.cli.views import operation


def roll(state):
    node = NodeUpgrade(node="n1", rack="r1", platform="linux-64", was="old", to="new", state=state)
    return UpgradeView(operation="upgrade", state="running", nodes=[node])


@pytest.mark.parametrize("arguments", [(), ("n1", "--all"), ("--cancel", "n1")])
def test_bad_usage_starts_nothing(api, llmgw, arguments):
    assert llmgw("node", "upgrade", *arguments).returncode == 2
    assert not api.bodies


def test_a_folder_of_releases_reaches_the_server_as_an_absolute_path(api, llmgw, tmp_path):
    api.on_action("POST /upgrade", roll("waiting"))
    done = llmgw("node", "upgrade", "n1", "--releases", "bundles", "--no-wait", cwd=tmp_path)
    assert "llmgw ctl operations upgrade" in done.stderr
    assert api.bodies[0]["releases"] == str(tmp_path / "bundles")


@pytest.mark.parametrize(("state", "status"), [("waiting", 0), ("failed", 1)])
def test_cancelling_succeeds_unless_the_node_in_hand_fails(api, llmgw, state, status):
    api.on_action("POST /upgrade/cancel", roll("trying"))
    api.on("GET /operations/upgrade", operation("failed", "cancelled by ann", id="upgrade"))
    api.on("GET /upgrade", roll(state))
    done = llmgw("node", "upgrade", "--cancel")
    assert done.returncode == status
    assert ("failed" if status else "not reached") in done.stdout
