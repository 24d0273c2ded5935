"""Changing the fleet from the console."""

import pytest

from llmgw.control.maintenance import claims, facility
from llmgw.control.slurm import lending
from llmgw.proto.maintenance import HoldRequest
from llmgw.proto.slurm import LendRequest
from llmgw.store import nodes, operations
from tests.console.harness import enable_slurm
from tests.support.admin import Listener
from tests.support.stored import at_once


async def test_a_rack_is_held_and_released_only_after_each_dry_run(server, room):
    async with server.console() as user:
        await user.press("3", "h", "tab", *"fan", "tab", "space", "enter")
        await user.sees("would be held, with 2 nodes: gpu1, gpu2", f"move {room.id} from gpu1[0] to gpu3[0]")
        assert server.node("gpu1")["claims"] == []
        await user.confirms()
        await user.sees("draining: fan")
        assert [(c["owner"], c["effect"]) for c in server.node("gpu2")["claims"]] == [
            ("hold:rack:r1", "drain")
        ]

        server.admin().post("/nodes/gpu2/cordon")
        await user.press("x", "enter")
        await user.sees("gpu2 would stay out of service, for operator")
        assert server.node("gpu1")["state"] == "draining"
        await user.confirms()
        await user.sees("rack:r1", without="draining: fan")
        assert server.node("gpu1")["state"] == "ready"


async def test_nothing_but_what_the_dry_run_showed_can_be_confirmed(server, room):
    async with server.console() as user:
        await user.press("d", "enter")
        await user.sees("y confirm")
        await user.press("enter", "c", "2")
        await user.sees("Drain gpu1", "y confirm")
        await user.fills(deadline="soon")
        await user.press("y")
        await user.sees("enter dry run", without="Dry run;")
        await user.press("enter")
        await user.sees("'soon'", without="y confirm")
        await user.fills(deadline="1h")
        await user.press("enter")
        await user.sees("Whatever is left at")
        await user.press("escape")
        await user.sees("1 Nodes", "NOTES", without="Drain gpu1")
    assert server.node("gpu1")["claims"] == []


async def test_a_node_is_cordoned_drained_and_brought_back(server, room):
    async with server.console() as user:
        for key, forecast, state in (
            ("c", "gpu1 would be cordoned, for operator", "cordoned"),
            ("d", f"move {room.id}", "draining"),
            ("u", "gpu1 would be ready", "ready"),
        ):
            await user.press(key, "enter")
            await user.sees(forecast)
            await user.confirms()
            await user.sees(f"gpu1 is {state}")


async def test_setting_a_location_warns_of_the_hold_that_it_moves_into(server, room, state):
    with state.store.writing() as db:
        facility.hold(db, state.config, "ada", HoldRequest(domain="rack:r2"))
    async with server.console() as user:
        await user.press("e", "enter")
        await user.sees("change a field first")
        await user.fills(site="oslo", rack="r2", pdu="")
        await user.press("enter")
        await user.sees("llmgw.io/site=oslo", "gpu1 comes under hold:rack:r2")
        await user.confirms()
    assert server.node("gpu1")["labels"] == {"llmgw.io/site": "oslo", "llmgw.io/rack": "r2"}


async def test_nodes_are_lent_and_reclaimed_and_a_refusal_says_why(server, room, state):
    with state.store.writing() as db:
        enable_slurm(db, "gpu1", "gpu2")
        nodes.set_presence(db, "gpu2", "unreachable")

    def phases():
        return [each["phase"] for each in server.admin().get("/slurm")["nodes"]]

    async with server.console() as user:
        await user.press("4", "down", "l", "enter")
        await user.sees("gpu2 is not lent", without="y confirm")
        await user.fills(nodes="gpu1, gpu2")
        await user.press("enter")
        await user.sees("gpu2 is not lent", "Would lend gpu1.", f"move {room.id}")
        assert phases() == ["llmgw", "llmgw"]
        await user.confirms()
        await user.sees("lending")
        await user.press("up", "r", "enter")
        await user.sees("gpu1 has no Slurm job to wait for")
        assert phases() == ["lending", "llmgw"]
        await user.confirms()
    assert phases() == ["llmgw", "llmgw"]


async def test_scaling_shows_what_would_not_fit(server, room):
    async with server.console() as user:
        await user.press("2", "s", *"-1", "enter")
        await user.sees("replicas: Input should be greater than or equal to 0")
        await user.fills(replicas="5")
        await user.press("enter")
        await user.sees("unplaced chat", "start chat on gpu")
        await user.confirms()
        await user.sees("1/5")


async def test_a_viewers_token_shows_the_fleet_and_is_refused_changes(server, room, state, tmp_path):
    (token := tmp_path / "token").write_text(Listener(state).with_accounts().tokens["vera"])
    async with server.console(token_file=token) as user:
        await user.sees("gpu4")
        await user.press("u")
        await user.sees("Uncordon gpu1", "operator", "enter dry run", without="Asking")


async def test_a_confirmation_that_reaches_no_server_is_not_called_accepted(server, room):
    async with server.console() as user:
        await user.press("c", *"fan", "enter")
        await user.sees("y confirm")
        server.stop()
        await user.press("y")
        await user.sees("no server answers", "fan", "enter dry run", without="accepted")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/nodes/gpu4/cordon", {}),
        ("/nodes/gpu1/uncordon", {}),
        ("/nodes/gpu1/labels", {"set": {"llmgw.io/rack": "r2"}}),
        ("/facility/release", {"domain": "rack:r2"}),
        ("/slurm/reclaim", {"nodes": ["gpu2"], "deadline": "1m"}),
        ("/scale", {"model": "chat", "replicas": 0}),
    ],
)
async def test_a_dry_run_changes_nothing_where_its_command_does(state, room, path, body):
    with state.store.writing() as db:
        enable_slurm(db, "gpu2")
        at_once(db, lending.prepare, state.config, "ada", LendRequest(nodes=["gpu2"]))
        claims.cordon_all(db, "ada", ["gpu1"], "")
        facility.hold(db, state.config, "ada", HoldRequest(domain="rack:r2"))

    async def everything():
        lists = [(await api.get(each)).json() for each in ("/nodes", "/models", "/events", "/operations")]
        return lists, await state.store.read(operations.revision)

    async with Listener(state).api() as api:
        before = await everything()
        (await api.post(f"/dry-run{path}", json=body)).raise_for_status()
        assert await everything() == before
        (await api.post(path, json=body)).raise_for_status()
        assert await everything() != before
