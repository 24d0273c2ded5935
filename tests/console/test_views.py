"""What the console shows."""

import os
import pty
import select
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from llmgw.control.maintenance import claims, drains, facility
from llmgw.control.nodes import labels
from llmgw.control.restore import waiting
from llmgw.control.upgrades import requests
from llmgw.proto.calls import Outcome, Ref
from llmgw.proto.facility import FacilitySettings
from llmgw.proto.maintenance import DrainRequest, HoldRequest, LabelRequest
from llmgw.proto.reports import Health
from llmgw.proto.upgrades import UpgradeRequest
from llmgw.store import nodes, operations, replicas
from tests.console.harness import Server, add_nodes, add_serving
from tests.runner.harness import Site
from tests.support.pki import credentials_for
from tests.support.stored import add_node, at_once
from tests.support.waiting import until

MARKUP = "[b]x[/b] [@click=app.quit]y[/] [/oops]"
ESCAPES = "\x1b[2J\x1b]0;title\x07a\u202eb"


def fail(db, id, kind, step):
    operations.request(db, Ref(id=id, kind=kind), "ada")
    operations.finish(db, Outcome(id=id, generation=1, step=step, failed=True))


async def test_each_view_of_an_empty_cluster_says_what_to_do(server):
    async with server.console() as user:
        await user.sees("Nothing is wrong with 0 nodes", "llmgw node add")
        await user.press("d", "enter", "n", "down")
        for key, words in (("2", "ctl apply"), ("right", "No node has a location"), ("4", "slurm enable")):
            await user.press(key)
            await user.sees(words)
        await user.pilot.click(user.app.query("Tab").last())
        await user.sees("No operations")


async def test_what_is_wrong_among_200_nodes_shows_at_once_and_n_visits_each(state):
    budgets = FacilitySettings(budgets={"rack:r50": "1kW"})
    state = replace(state, config=state.config.model_copy(update={"facility": budgets}))
    with state.store.writing() as db:
        add_nodes(db, 200)
        add_serving(db, state, "big", profiles=[{"gpus": 8}])
        for number in range(150, 155):
            nodes.set_presence(db, f"gpu{number}", "lost")
        claims.follow_health(db, "gpu199", Health(problems=["the disk is full"]))
        fail(db, "onboard/new", "OnboardNode", "ssh refused the key")
    (server := Server(state)).start()
    try:
        async with server.console() as user:
            await user.sees(
                "1 Nodes (6)",
                "2 Models (1)",
                "3 Facility (1)",
                "5 Operations (1)",
                "gpu150, gpu151, gpu152 and 2 more: lost",
                "big: unplaced",
                "gateway: silent: none is heard",
                "and 3 more; n goes",
            )
            await user.press("n")
            await user.sees("gpu150 is lost", "✗ gpu150  lost", "Fix: check the machine")
            await user.press(*"nnnnnn", "enter")
            await user.sees("big is unplaced", "No place for the next:", "rejects")
            await user.press("escape", "n")
            await user.sees("over power: counts 1.6 kW", "160%")
            await user.press("n", "enter")
            await user.sees("onboard/new: failed", "ssh refused the key", "esc back")
            await user.press("escape", "1", "slash", *"r99", "enter")
            await user.sees("gpu197", "gpu198 is ready", without="gpu196")
            await user.press("escape", "end")
            await user.sees("gpu200 is ready", "gpu196")
    finally:
        server.stop()


async def test_a_restore_that_waits_is_a_problem_and_an_upgrade_is_shown_node_by_node(server, room, state):
    with state.store.writing() as db:
        at_once(db, requests.prepare_start, "ada", UpgradeRequest(all=True))
        waiting.begin(db, 1000.0)
    async with server.console() as user:
        await user.sees("a restore waits, and no operation runs", without="Nothing is wrong")
        await user.press("5", "slash", *"upg", "enter", "enter")
        await user.sees("gpu1: waiting; 0", "gpu4: waiting; 0")


async def test_the_console_lists_what_the_server_does(server, room, state):
    with state.store.writing() as db:
        drains.drain(db, state.config, "ada", "gpu1", DrainRequest(deadline=3600))
    (listed,) = server.admin().get("/status")
    async with server.console(size=(120, 24)) as user:
        await user.sees(f"chat: {listed['what']}", "2 Models (1)", without="Nothing is wrong")
        await user.press("n")
        await user.sees("llmgw ctl uncordon gpu1")


async def test_the_cursor_stays_on_its_node_as_others_come_and_go(server, state):
    with state.store.writing() as db:
        add_nodes(db, 40)
    async with server.console() as user:
        await user.press("pagedown", "pagedown", "up", "up")
        name = user.app.table.row.name
        lines = (await user.sees(f"{name} is ready")).splitlines()
        (at,) = (number for number, line in enumerate(lines) if line.startswith(f"  {name} "))
        with state.store.writing() as db:
            add_node(db, "a1")
            add_node(db, "a2")
        await user.looks_again()
        lines = (await user.sees("42 nodes", f"{name} is ready")).splitlines()
        assert lines[at].startswith(f"  {name} ")
        with state.store.writing() as db:
            nodes.forget(db, name)
        await user.looks_again()
        await user.sees(f"gpu{int(name[3:]) + 1} is ready")


async def test_a_restart_shows_as_stale_data_and_is_ridden_out_even_with_a_new_token(
    server, room, state, tmp_path
):
    (token := tmp_path / "token").write_text("an-old-token")
    async with server.console(token_file=token, every=0.2) as user:
        await user.sees("No data yet", "refused the admin token", without="No node has joined")
        token.write_text(state.config.admin_token_file.read_text())
        await user.sees("Nothing is wrong")
        await user.press("down")
        server.stop()
        await user.sees("STALE", "no server answers", "gpu2 is ready", without="Nothing is wrong")
        with state.store.writing() as db:
            claims.cordon_all(db, "ada", ["gpu2"], "")
        server.start()
        await user.sees("gpu2 is cordoned", without="STALE")


async def test_a_server_that_hangs_holds_up_neither_the_keys_nor_quitting(server, room):
    async with server.console(every=0.2, stale_after=1) as user:
        server.answering.clear()
        await user.sees("STALE", "slow to answer")
        await user.press("down", "u")
        await user.sees("Uncordon gpu2", "Asking what would happen")
        await user.press("escape", "q")
    assert user.app.return_code == 0


async def test_names_labels_and_reasons_stay_text(server, state):
    with state.store.writing() as db:
        add_nodes(db, 1)
        add_serving(db, state, MARKUP)
        at_once(db, labels.prepare, "ada", ["gpu1"], LabelRequest(set={"llmgw.io/rack": "[i]r[/x]"}))
        facility.hold(db, state.config, "ada", HoldRequest(domain="rack:[i]r[/x]", reason=MARKUP + ESCAPES))
        fail(db, "stage/[/x]", "StageWeights", MARKUP + ESCAPES)
    async with server.console(size=(160, 40)) as user:
        for keys in ("1", "1 enter", "2", "2 enter", "3", "3 enter", "5", "5 enter", "2 s enter"):
            await user.press(*keys.split())
            shown = await user.sees(MARKUP, "esc " if "enter" in keys else "quit")
            assert not set(shown) & set("\x1b\x07\u202e")
            if "s" not in keys:
                await user.press("escape")
        await user.sees("y confirm")
        await user.press("y")
        await user.sees(f"Scale {MARKUP}: accepted", f"{MARKUP}a\\u202eb")


async def test_a_real_runners_log_is_tailed_as_text_across_a_restart(server, room, state, tmp_path):
    def write(words):
        Path(f"/proc/{runner.status.pid}/fd/1").write_text(words)

    with Site(tmp_path) as site:
        site.node = credentials_for(state.authority, tmp_path / "gpu1", "node", "gpu1")
        runner = site.ready(room.id)
        with state.store.writing() as db:
            replicas.set_status(db, room.id, "gpu1", runner.status)
        write(f"first {MARKUP}{ESCAPES}\n")
        async with server.console(size=(100, 24), every=0.4) as user:
            await user.press("2", "t")
            await user.sees(f"{room.id} | first {MARKUP}a\\u202eb")
            server.stop()
            await user.sees("STALE")
            write("second\nwith no end")
            server.start()
            shown = await user.sees("| second", "| with no end", without="STALE")
            assert shown.count("first") == 1
            write("".join(f"line {number}\n" for number in range(100)))
            await user.sees("line 99")


def test_the_command_runs_on_a_terminal_with_ctls_variables_and_refuses_a_pipe(server, room, state):
    command = [sys.executable, "-m", "llmgw", "console"]
    token = state.config.admin_token_file.read_text()
    env = os.environ | {
        "LLMGW_ADMIN": f"127.0.0.1:{server.port}",
        "LLMGW_ADMIN_TOKEN": token,
        "TERM": "xterm",
    }
    piped = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (piped.returncode, "needs a terminal" in piped.stderr) == (2, True)

    ours, its = pty.openpty()
    drawn = bytearray()

    def read():
        while select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 65536))
        return drawn

    with subprocess.Popen(
        command, env=env, stdin=its, stdout=its, stderr=its, start_new_session=True
    ) as console:
        try:
            until(lambda: b"gpu4" in read(), "the nodes")
            os.write(ours, b"q")
            until(lambda: read() and console.poll() is not None, "its end")
        finally:
            console.kill()
            os.close(ours)
            os.close(its)
    assert console.returncode == 0
