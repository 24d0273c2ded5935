"""The commands that are made from actions, against a real admin listener."""

import json
import subprocess
import sys

import pytest
import typer
from fastapi import APIRouter
from typer.testing import CliRunner

from llmgw.api import actions as routes
from llmgw.api.app import with_routes
from llmgw.api.dashboard import forms
from llmgw.api.dashboard.pages import page_router
from llmgw.cli.client import Admin
from llmgw.cli.ctl.declared import command_of
from llmgw.control.actions.invocation import FUNCTIONS, writes
from llmgw.control.slurm import lending
from llmgw.proto.actions.action import Action, Answer, Dialog
from llmgw.proto.actions.catalog import ACTIONS
from llmgw.proto.actions.inputs import NODES, Input
from llmgw.proto.actions.keys import CREATE_KEY, REVOKE_KEY
from llmgw.proto.actions.maintenance import SomeNodes
from llmgw.proto.events import EventQuery
from llmgw.proto.slurm import LendRequest, Shared
from llmgw.store import claims, events, labels, replicas, slurm
from tests.console.harness import add_nodes, add_serving, enable_slurm
from tests.dashboard.reading import confirm
from tests.support.stored import add_model, at_once


@pytest.fixture
def ctl(llmgw, served, state):
    """gpu1 and gpu2 are in rack r1, gpu3 and gpu4 in r2, and `chat` serves on gpu1."""
    with state.store.writing() as db:
        add_nodes(db, 4)
        add_serving(db, state)
        assert [list(each.nodes) for each in replicas.every(db)] == [["gpu1"]]
    return lambda *words: llmgw("ctl", *words, env=served)


def effects(state):
    with state.store.reading() as db:
        return {node: [claim.effect for claim in found] for node, found in claims.by_node(db).items()}


def test_each_action_has_its_function():
    assert set(FUNCTIONS) == set(ACTIONS)


def test_nodes_that_are_drained_together_take_none_of_each_others_replicas(ctl, state):
    first, *others = json.loads(ctl("drain", "gpu[1-2]", "gpu3", "--dry-run", "--json").stdout)
    assert [move["goes_to"][0]["node"] for move in first["moves"]] == ["gpu4"]
    assert [(each["nodes"], each["moves"], each["operation"]) for each in others] == [
        (["gpu2"], [], None),
        (["gpu3"], [], None),
    ]
    assert effects(state) == {}
    started = ctl("drain", "gpu[1-3]", "--no-wait")
    assert started.stdout == "Draining gpu1, gpu2, gpu3.\n" and "drain/gpu3" in started.stderr
    assert effects(state) == {"gpu1": ["drain"], "gpu2": ["drain"], "gpu3": ["drain"]}


def test_one_wrong_name_changes_no_node(ctl, state):
    refused = ctl("cordon", "gpu[3-5]")
    assert (refused.returncode, "no node 'gpu5'" in refused.stderr, effects(state)) == (1, True, {})


def test_one_node_gives_an_object_and_the_words_are_true_of_each(ctl):
    assert json.loads(ctl("cordon", "gpu2", "--json").stdout)["state"] == "cordoned"
    ctl("facility", "hold", "rack:r2", "--no-wait")
    done = ctl("uncordon", "gpu2,gpu3")
    assert done.stdout == "gpu2 is ready. gpu3 is cordoned, for hold:rack:r2.\n"
    assert done.stderr == "No operator had cordoned gpu3.\n"


def test_several_nodes_are_labelled(ctl, state):
    assert ctl("label", "gpu[1-2]", "gpu4", "team=nlp", "llmgw.io/pdu-").returncode == 0
    with state.store.reading() as db:
        assert {id for id, found in labels.in_force(db).items() if "team" in found} == {
            "gpu1",
            "gpu2",
            "gpu4",
        }
    slip = ctl("label", "gpu1", "team")
    assert (slip.returncode, "'team' is neither" in slip.stderr) == (2, True)


def test_a_bad_value_is_named_by_its_flag(ctl):
    refused = ctl("drain", "gpu1", "--grace", "10")
    assert (refused.returncode, "--grace: '10' needs a unit" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("words", "fate"),
    [
        (("drain", "gpu[3-4]"), "the drain waits for them"),
        (("facility", "hold", "rack:r2", "--drain", "--deadline", "1h"), "requeued"),
        (("facility", "hold", "rack:r2"), "They keep running"),
    ],
)
def test_a_dry_run_names_slurms_jobs_its_controller_and_its_file_server(ctl, state, words, fate):
    with state.store.writing() as db:
        enable_slurm(db, "gpu3", "gpu4")
        at_once(db, lending.prepare, state.config, "ada", LendRequest(nodes=["gpu4"]))
        slurm.save(db, slurm.member(db, "gpu4"), phase="lent")
        report = slurm.report(db, "gpu4")
        slurm.save_report(
            db, "gpu4", report.model_copy(update={"tenancy": report.tenancy.model_copy(update={"jobs": 2})})
        )
        slurm.configure(db, shared=Shared(path="/shared", server="gpu3"))
    said = ctl(*words, "--dry-run").stdout
    assert "gpu4 runs 2 Slurm jobs" in said and fate in said
    assert "gpu3 is Slurm's controller" in said and "gpu3 serves /shared" in said
    assert "Slurm" not in ctl("drain", "gpu1", "--dry-run").stdout


def test_bash_completes_commands_flags_and_the_servers_names(ctl, served, state, llmgw):
    with state.store.writing() as db:
        add_model(db, "c$(touch x)")
    script = subprocess.run(
        ["bash", "-c", '"$0" -m llmgw --show-completion; :', sys.executable],
        capture_output=True,
        text=True,
        check=True,
    ).stdout

    def offered(line):
        words = ["llmgw", *line.split(" ")]
        call = (
            f'{script}\nllmgw() {{ "{sys.executable}" -m llmgw "$@"; }}\n'
            'COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _llmgw_completion "$PROGRAM"; echo "${COMPREPLY[@]}"'
        )
        env = served | {"PROGRAM": f"{sys.prefix}/bin/llmgw", "PATH": "/usr/bin:/bin"}
        return subprocess.check_output(["bash", "-c", call, "-", *words], env=env, text=True).split()

    assert offered("ctl dr") == ["drain"]
    assert offered("ctl drain --gr") == ["--grace"]
    assert offered("ctl drain gpu") == ["gpu1", "gpu2", "gpu3", "gpu4"]
    assert offered("ctl scale c") == ["chat"]


def test_a_lend_or_a_reclaim_that_changes_nothing_says_so(ctl, state):
    with state.store.writing() as db:
        enable_slurm(db, "gpu3", "gpu4")
        at_once(db, lending.prepare, state.config, "ada", LendRequest(nodes=["gpu4"]))
        slurm.save(db, slurm.member(db, "gpu4"), phase="lent")
    assert ctl("slurm", "lend", "gpu4").stdout == "Slurm already has gpu4.\n"
    assert json.loads(ctl("slurm", "lend", "gpu4", "--json").stdout)["lent"] == ["gpu4"]
    assert ctl("slurm", "reclaim", "gpu3").stdout == "Slurm does not have gpu3.\n"


def test_a_schedules_dry_run_does_not_say_that_nothing_moves(ctl, state):
    with state.store.writing() as db:
        enable_slurm(db, "gpu1")
    window = ["--days", "mon-sun", "--from", "00:00", "--to", "23:59", "--tz", "UTC"]
    said = ctl("slurm", "schedule", "set", "always", "--nodes", "gpu1", *window, "--dry-run").stdout
    assert said.startswith("always, of 1 node") and "Nothing would move" not in said


async def test_a_dry_runs_notes_hold_all_that_it_says(ctl, listener):
    tried = (await listener.api().post("/dry-run/nodes/gpu2/uncordon")).json()
    assert tried["notes"] == ["gpu2 would be ready.", "No operator had cordoned gpu2."]


def test_the_typed_client_puts_a_deletes_other_fields_in_the_query(served):
    client = Admin(served["LLMGW_ADMIN"], served["LLMGW_ADMIN_TOKEN"])
    for account in ("uma", "vera"):
        client.perform(CREATE_KEY, CREATE_KEY.parse({"name": "a/b", "account": account}))
    revoked = client.perform(REVOKE_KEY, REVOKE_KEY.parse({"name": "a/b", "account": "vera"})).result
    assert (revoked.account, revoked.state) == ("vera", "revoked")


class Tag(SomeNodes):
    tag: str


TAG = Action(
    "tag",
    "POST /tags",
    "operator",
    Tag,
    list[str],
    "Tag nodes.",
    inputs=[NODES, Input("tag", "Tag")],
    command="tag",
    dialog=Dialog("/tag", "Tag", "Tag", rehearsed=True),
)


@pytest.fixture
def with_tag(monkeypatch):
    """A new action: a declaration and a function, and nothing else."""
    monkeypatch.setitem(FUNCTIONS, TAG, None)

    @writes(TAG)
    def tag(db, call, request):
        for id in request.nodes:
            labels.put(db, id, "tag", request.tag)
        return Answer(
            result=request.nodes, summary=f"{' '.join(request.nodes)} {call.be(2)} tagged {request.tag}"
        )

    router, pages = APIRouter(), page_router()
    routes.add_routes(router, TAG)
    forms.add_routes(pages, forms.Offer(TAG))
    monkeypatch.setattr("llmgw.api.usage.router", router)
    monkeypatch.setattr("llmgw.api.debug.router", pages)
    monkeypatch.setattr("tests.support.admin._routes", with_routes)


async def test_a_declaration_gives_a_route_a_dry_run_a_record_a_dialog_and_a_command(
    with_tag, served, listener, state
):
    def recorded():
        with state.store.reading() as db:
            return [
                (each.author, each.what) for each in events.find(db, EventQuery()) if "tagged" in each.what
            ]

    app = typer.Typer()
    app.command()(command_of(TAG))
    tried = CliRunner().invoke(app, ["n[1-2]", "--tag", "a", "--dry-run"], env=served)
    assert (tried.stdout, recorded()) == ("n1 n2 would be tagged a\n", [])
    assert await state.store.read(labels.of_node, "n1") == {}
    assert json.loads(CliRunner().invoke(app, ["n[1-2]", "--tag", "a", "--json"], env=served).stdout) == [
        "n1",
        "n2",
    ]
    await confirm(await listener.browser("otto"), "/tag", nodes="n[2-3]", tag="b")
    assert (await listener.api("vera").post("/tags", json={"nodes": ["n1"], "tag": "c"})).status_code == 403
    assert recorded() == [("admin", "n1 n2 are tagged a"), ("otto", "n2 n3 are tagged b")]
    assert await state.store.read(labels.of_node, "n2") == {"tag": "b"}
