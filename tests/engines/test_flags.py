"""Arguments as people type them, or paste them from a recipe."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.config import yamlfile
from llmgw.engines import arguments
from llmgw.engines.checks import Versions, check_settings, tidied
from llmgw.engines.vllm.free_memory import utilization
from llmgw.proto.models import ModelsFile, ModelSpec, Profile
from llmgw.util.errors import BadInput

JSON = '{"method": "mtp", "num_speculative_tokens": 1}'


def read(lines, engine="vllm", versions=None):
    text = f"models:\n- name: m\n  source: hf:org/m\n  engine: {engine}\n  {lines}\n"
    (spec,) = yamlfile.parse(text.encode(), ModelsFile, name="models.yaml").models
    spec = tidied(spec)
    check_settings(spec, versions or Versions())
    assert tidied(spec) == spec
    return spec


@pytest.mark.parametrize(
    "typed",
    [
        "[--kv-cache-dtype, fp8, --enforce-eager]",
        "[--kv-cache-dtype fp8, --enforce-eager]",
        "[--kv_cache_dtype, fp8, --enforce_eager]",
        '["--kv-cache-dtype fp8 --enforce-eager"]',
        "--kv-cache-dtype fp8 --enforce-eager",
        "--kv-cache-dtype  'fp8'\t--enforce-eager",
        "|\n    # less memory\n    --kv-cache-dtype fp8\n    # no graphs\n    --enforce-eager",
        "\n  - --kv-cache-dtype fp8\n  - --enforce-eager",
        "\n  - --kv-cache-dtype fp8 \\\n  - --enforce-eager",
        "|\n    --kv-cache-dtype fp8 \\\n    --enforce-eager",
        ">\n    --kv-cache-dtype fp8 \\\n    --enforce-eager",
    ],
)
def test_every_usual_way_to_write_two_flags_means_the_same(typed):
    assert read(f"args: {typed}").args == ["--kv-cache-dtype", "fp8", "--enforce-eager"]


@pytest.mark.parametrize(
    "typed",
    [
        f"[--speculative-config, '{JSON}']",
        f"['--speculative-config {JSON}']",
        f"|\n    --speculative-config '{JSON}'",
    ],
)
def test_json_stays_one_value(typed):
    assert read(f"args: {typed}").args == ["--speculative-config", JSON]


@pytest.mark.parametrize(
    ("engine", "typed", "expected"),
    [
        ("llamacpp", "[--threads=2, --cache_type_k, q8_0]", ["--threads", "2", "--cache-type-k", "q8_0"]),
        ("llamacpp", "-fa on --seed -1", ["-fa", "on", "--seed", "-1"]),
        ("vllm", "[--dtype=half, -O3, -cc.mode=3]", ["--dtype=half", "-O3", "-cc.mode=3"]),
        ("vllm", "--dtype=half --seed 1", ["--dtype=half", "--seed", "1"]),
        ("vllm", "[--chat-template, '{{ a }} b']", ["--chat-template", "{{ a }} b"]),
        ("vllm", "--limit-mm-per-prompt.video_x 0", ["--limit-mm-per-prompt.video_x", "0"]),
        ("vllm", "-O 3", ["-O", "3"]),
        ("sglang", "--tp 2 --ep 2", ["--tp", "2", "--ep", "2"]),
    ],
)
def test_each_engine_gets_the_form_that_it_reads(engine, typed, expected):
    assert read(f"args: {typed}", engine).args == expected


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("[--kv-cahce-dtype, fp8]", "not a flag of vllm .*did you mean --kv-cache-dtype"),
        ("[--kv-cache-dtype]", "needs a value"),
        ("[--kv-cache-dtype, FP8]", "takes one of .*fp8"),
        ("[--enforce-eager, true]", "takes no value"),
        ("[--enforce-eager=false]", "takes no value"),
        ("[--dtype, half, enforce-eager]", "has 2 values"),
        ("[--gpu-memory-utilization, 90%]", "takes a number"),
        ("[\u2014dtype, half]", "typographic dash"),
        ("[--dtype\u00a0half]", "no-break space"),
        ("[--gpu-memory-utilization, 90]", "up to 1"),
        ("[--limit-mm-per-prompt, image=4]", "is not JSON"),
        ("[--foo.bar, 1]", "not a flag"),
        ("[--max-num-seqs.x, 1]", "has no keys"),
        ("vllm serve org/m --dtype half", "llmgw adds the program"),
        ("{dtype: half}", "as a list"),
        ("\n  - --dtype: half", "as a list"),
        ("[--speculative-config, {method: mtp}]", "JSON in single quotes"),
        ("[--speculative-config, '{\u201cmethod\u201d: 1}']", "is not JSON"),
        ('--dtype half --speculative-config {"method":"mtp"}', "is not JSON"),
        ("--chat-template 'open", "quotes do not match"),
    ],
)
def test_what_the_engine_would_refuse_is_refused_with_the_right_form(typed, words):
    with pytest.raises(BadInput, match=words):
        read(f"args: {typed}")


def test_another_versions_flags_are_left_to_that_version():
    (versions := Versions()).add("vllm", "0.99.0", on_gpus=True)
    assert read("args: [--newer-flag]", versions=versions).args == ["--newer-flag"]


@given(st.lists(st.text(st.characters(min_codepoint=32, exclude_characters="\\"), min_size=1), max_size=4))
def test_a_quoted_command_line_gives_back_its_words(values):
    words = [word for value in values for word in ("--chat-template", f"x{value}")]
    spec = ModelSpec(name="m", source="hf:org/m", engine="vllm", args=[shlex.join(words)] if words else [])
    assert tidied(spec).args == words


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("env: TOKEN=hunter2", "must be a mapping"),
        ("env: [TOKEN=hunter2]", "must be a mapping"),
        ("env: {TOKEN=hunter2: }", "write NAME: value"),
        ("env: {TOKEN: hunter2,more}", "holds a comma"),
        ("env: {TOKEN: [hunter2]}", "must be text"),
        ("env: {CUDA_VISIBLE_DEVICES: hunter2}\n  profiles: [{gpus: 1}]", "use `gpus`"),
        ("env: {VLLM_API_KEY: hunter2}\n  profiles: [{gpus: 1}]", "keys belong to the gateway"),
        ("profiles: [{engine: sglang}]", "`engine` is vllm, but a profile names sglang"),
    ],
)
def test_a_mistake_in_a_models_settings_is_named_and_no_secret_is(lines, words):
    with pytest.raises(BadInput, match=words) as raised:
        read(lines)
    assert "hunter2" not in str(raised.value)


def test_a_profile_takes_its_models_engine_and_args_need_one():
    assert read("profiles: [{gpus: 2}]").profiles[0].engine == "vllm"
    with pytest.raises(ValueError, match="`args` need an `engine`"):
        ModelSpec(name="m", source="hf:org/m", args=["--dtype", "half"])


def test_a_recipes_flag_for_trust_becomes_the_models_key():
    spec = read("profiles: [{args: --trust-remote-code --dtype half}]")
    assert (spec.trust_remote_code, spec.profiles[0].args) == (True, ["--dtype", "half"])


@pytest.mark.parametrize("args", [["--gpu_memory_utilization=0.5"], ["--gpu-memory-util", "0.5"]])
def test_the_planner_reads_a_flag_in_each_spelling_that_vllm_takes(args):
    assert utilization(Profile(engine="vllm", args=args)) == 0.5


def test_a_flag_of_llamacpp_is_no_abbreviation_of_a_longer_one():
    assert not arguments.has(Profile(engine="llamacpp", args=["--reasoning", "off"]), "--reasoning-format")
