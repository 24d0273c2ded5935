"""What `apply` makes of a model's settings, and what an upgrade makes of a stored model."""

import asyncio

import pytest
from sqlalchemy import update
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from llmgw.activities.control.replicas import Replicas
from llmgw.control.models import changes, routes
from llmgw.control.models.previews import estimate_lines
from llmgw.proto.calls import replica_ref
from llmgw.proto.reports import FEATURES, Gpu, InstalledEngine
from llmgw.proto.views import ApplyRequest, RollbackRequest
from llmgw.store import models as stored
from llmgw.store import nodes, replicas
from llmgw.store.tables import model_versions
from llmgw.util.errors import Forbidden, Refused
from tests.artifacts.models import save_gguf, save_gguf_adapter, save_llama, save_peft
from tests.support.stored import add_node, at_once, reconcile, serve_all

TEMPLATE = "{% for tool in tools %}{{ tool }}{% endfor %}<tool_call>{{ call | tojson }}</tool_call>"


def add_gpu_node(state, features=FEATURES):
    gpus = [Gpu(index=n, gpu_class="h100", memory=80 * 2**30, compute_capability="9.0") for n in range(8)]
    with state.store.writing() as db:
        add_node(db, "g1", gpus=gpus, driver_version="580.65", features=features)
        engines = {"vllm": InstalledEngine(version="0.32.0"), "sglang": InstalledEngine(version="0.5.23")}
        nodes.save(db, nodes.get(db, "g1").model_copy(update={"engines": engines}))


@pytest.fixture
def folder(tmp_path):
    return save_llama(tmp_path / "model")


@pytest.fixture
def apply(state, folder):
    add_gpu_node(state)

    def apply(dry_run=False, on_new_code=lambda _: None, **settings):
        request = ApplyRequest(
            models=[{"name": "m", "source": f"file:{folder}", **settings}], dry_run=dry_run
        )
        return asyncio.run(changes.apply(state, "test", request, on_new_code))[0]

    return apply


def read(state, query, *arguments):
    with state.store.reading() as db:
        return query(db, *arguments)


def serve(state):
    with state.store.writing() as db:
        reconcile(db, state)
        serve_all(db)


def test_the_dry_run_shows_the_parsers_and_the_whole_command_line(apply, folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    settings = {"engine": "vllm", "args": "--dtype half", "slots": 8, "env": {"TOKEN": "hunter2"}}
    change = apply(dry_run=True, **settings)
    assert change.estimate.derived
    shown = "".join(f"{line}\n" for line in estimate_lines("m", change.estimate))
    context = change.estimate.profiles[0].context
    assert f"context {context}, 8 slots" in shown
    assert "tool parser hermes" in shown
    assert f"vllm serve WEIGHTS --served-model-name=m --max-model-len {context} " in shown
    assert "--max-num-seqs 8 --enable-auto-tool-choice --tool-call-parser hermes --dtype half\n" in shown
    assert "hunter2" not in change.model_dump_json()


def test_the_dry_run_says_when_a_model_cannot_call_tools(apply):
    assert any("cannot call tools" in note for note in apply(dry_run=True).estimate.notes)


@pytest.mark.parametrize(
    ("engine", "args"), [("vllm", "-dp 8 --enable-expert-parallel"), ("sglang", "--tp 4 --dp 2")]
)
def test_parallel_sizes_in_args_decide_the_derived_gpus(apply, engine, args):
    (entry,) = apply(dry_run=True, engine=engine, args=args).estimate.profiles
    assert (entry.profile.engine, entry.profile.gpu_count) == (engine, 8)


def test_a_context_over_the_models_limit_needs_its_positions_scaled(apply):
    with pytest.raises(Refused, match=r"trained for .*--hf-overrides"):
        apply(engine="vllm", context=100_000)
    with pytest.raises(Refused, match="trained for"):
        apply(engine="vllm", context=100_000, args=["--hf-overrides", '{"tie_word_embeddings": false}'])
    args = ["--hf-overrides", '{"max_position_embeddings": 100000}']
    assert apply(engine="vllm", context=100_000, args=args).estimate.context == 100_000


@pytest.mark.parametrize(
    ("change", "version"),
    [
        ({"slots": 3, "replicas": 2}, 1),
        ({"args": "--dtype  half"}, 1),
        ({"args": []}, 2),
        ({"env": {"A": "other"}}, 2),
        ({"tool_parser": "hermes"}, 2),
        ({"engine": "sglang"}, 2),
    ],
)
def test_only_what_a_replica_starts_with_makes_a_new_version(state, apply, change, version):
    first = {"engine": "vllm", "args": ["--dtype", "half"], "env": {"A": "b"}}
    apply(**first)
    apply(**first | change)
    assert read(state, stored.require, "m").version == version


@pytest.mark.parametrize(
    ("template", "action"), [("{% if 1 %}plain{% endif %}", "unchanged"), (TEMPLATE, "updated")]
)
def test_reading_more_from_the_same_files_restarts_a_model_only_if_it_would_run_otherwise(
    state, apply, folder, template, action
):
    (folder / "chat_template.jinja").write_text(template)
    apply(engine="vllm")
    with state.store.writing() as db:
        earlier = stored.version(db, "m", 1).weights.model_dump(
            mode="json", exclude={"classes", "chat_template"}
        )
        db.execute(update(model_versions).values(weights=earlier))
    assert apply(engine="vllm").action == action


def test_code_that_changed_since_it_was_trusted_must_be_trusted_again(apply, folder):
    def refuse(name):
        raise Forbidden(f"{name} has new code")

    (folder / "modeling.py").write_text("print(1)")
    apply(engine="vllm", trust_remote_code=True)
    assert apply(engine="vllm", trust_remote_code=True, replicas=2, on_new_code=refuse).action == "scaled"
    (folder / "modeling.py").write_text("print('other')")
    with pytest.raises(Forbidden, match="m has new code"):
        apply(engine="vllm", trust_remote_code=True, on_new_code=refuse)


def test_a_replica_is_routed_with_the_adapters_of_its_own_version(state, apply, tmp_path):
    adapters = {name: f"file:{save_peft(tmp_path / name)}" for name in ("sql", "legal")}
    apply(engine="vllm", adapters={"sql": adapters["sql"]})
    serve(state)
    apply(engine="vllm", adapters=adapters)
    serve(state)
    (route,) = read(state, routes.table).routes
    assert route.adapters == ["legal", "sql"]
    assert [backend.adapters for backend in route.replicas] == [("sql",), ("legal", "sql")]


def test_an_adapter_cannot_take_a_name_that_is_in_use_even_by_a_rollback(state, apply, tmp_path):
    adapters = {"sql": f"file:{save_peft(tmp_path / 'sql')}"}
    apply(engine="vllm", adapters=adapters)
    serve(state)
    with pytest.raises(Refused, match="the adapter 'sql' of 'm' has the name of a model"):
        apply(name="sql")
    apply(engine="vllm")
    apply(name="sql")
    with pytest.raises(Refused, match="has the name of a model"), state.store.writing() as db:
        at_once(db, changes.prepare_rollback, state.config, "test", RollbackRequest(model="m"))


def prepare(state):
    with state.store.writing() as db:
        reconcile(db, state)
        (replica,) = replicas.every(db)
    return asyncio.run(ActivityEnvironment().run(Replicas(state).prepare_weights, replica_ref(replica.id)))


@pytest.mark.parametrize(
    ("settings", "what"), [({"env": {"A": "b"}}, "env"), ({"args": "-dp 2"}, "data-parallel size")]
)
def test_a_node_whose_release_would_leave_out_a_setting_is_not_given_the_model(state, apply, settings, what):
    add_gpu_node(state, features=[])
    apply(engine="vllm", **settings)
    with pytest.raises(ApplicationError, match=f"leave out the model's {what}; run `llmgw node upgrade g1`"):
        prepare(state)


@pytest.mark.parametrize(("args", "checked"), [([], True), (["--hf-overrides", '{"rope_theta": 1}'], False)])
def test_the_engine_judges_the_context_itself_where_args_may_change_the_limit(state, apply, args, checked):
    apply(engine="vllm", args=args)
    assert prepare(state).shards[0].context_checked is checked


def test_an_override_that_names_no_other_model_does_not_do_away_with_the_need_for_trust(apply, tmp_path):
    own = {"model_type": "novel", "architectures": ["NovelForCausalLM"], "auto_map": {"AutoConfig": "c.C"}}
    source = f"file:{save_llama(tmp_path / 'novel', **own)}"
    with pytest.raises(Refused, match="trust_remote_code: true"):
        apply(source=source, engine="vllm", args=["--hf-overrides", '{"rope_theta": 1}'])


def test_the_store_forgets_a_variable_that_no_replica_and_no_rollback_needs(state, apply):
    apply(engine="vllm", env={"TOKEN": "served"})
    serve(state)
    for value in ("mistyped", "current"):
        apply(engine="vllm", env={"TOKEN": value})
    with state.store.writing() as db:
        stored.forget_env(db, stored.with_unused_env(db))
        kept = [stored.version(db, "m", number).spec.env.get("TOKEN") for number in (1, 2, 3)]
    assert kept == ["served", None, "current"]


def test_a_gguf_is_judged_by_the_build_on_the_nodes_that_would_run_it(state, apply, tmp_path):
    with state.store.writing() as db:
        add_node(db, "cpu")
        engines = {"llamacpp": InstalledEngine(version="7880", build="cuda129")}
        nodes.save(db, nodes.get(db, "g1").model_copy(update={"engines": engines}))
    source = f"file:{save_gguf(tmp_path / 'm.gguf', architecture='qwen35')}"
    with pytest.raises(Refused, match=r"llama\.cpp 7880 lacks the architecture qwen35"):
        apply(source=source)
    assert apply(source=source, profiles=[{"gpus": 0}]).action == "created"


def test_a_gguf_adapter_leaves_only_llamacpp_to_derive(apply, tmp_path):
    change = apply(dry_run=True, adapters={"sql": f"file:{save_gguf_adapter(tmp_path / 'sql.gguf')}"})
    assert {entry.profile.engine for entry in change.estimate.profiles} == {"llamacpp"}


@pytest.mark.parametrize("settings", [{"args": "-tp 3"}, {"profiles": [{"gpus": 3}]}])
def test_gpus_that_cannot_divide_the_heads_are_refused_with_those_that_can(apply, settings):
    with pytest.raises(Refused, match=r"heads cannot be divided among 3 GPUs; .* one of 1, 2"):
        apply(engine="vllm", **settings)


def test_leaving_out_a_context_restarts_a_model_only_if_it_could_get_more(state, apply):
    limit = apply(dry_run=True).estimate.context
    for name, context, version in (("full", limit, 1), ("short", limit // 2, 2)):
        apply(name=name, context=context)
        apply(name=name)
        assert read(state, stored.require, name).version == version
