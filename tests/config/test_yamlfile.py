from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from llmgw.config import problems
from llmgw.config.problems import explain
from llmgw.config.server import ServerConfig
from llmgw.config.yamlfile import dump, parse, with_keys
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.models import ModelsFile, ModelSpec, Profile
from llmgw.proto.views import ApplyRequest
from llmgw.util.errors import BadInput

CHAT = "models:\n  - name: café\n    source: hf:a/b\n"


def read(text, model=ModelsFile):
    return parse(
        text if isinstance(text, bytes) else text.encode(), model, name="f.yaml", folder=Path("/etc/x")
    )


def refusal(text, model=ModelsFile):
    with pytest.raises(BadInput) as caught:
        read(text, model)
    return str(caught.value)


@pytest.mark.parametrize(
    "saved",
    [
        *(CHAT.encode(name) for name in ("utf-8-sig", "utf-16")),
        f"\ufeff{CHAT}".encode("utf-16-be"),
        CHAT + "\r" * 100_000,
        CHAT.replace("\n", "\r\n"),
        CHAT.replace("\n", "\r"),
        CHAT.replace("\n", " \t\n"),
        CHAT.replace(": ", ":\t"),
        f"---\n{CHAT}---\n",
        '{\n\t"models": [{"name":"café", "source": "hf:a/b"}]\n}',
    ],
    ids=lambda saved: ascii(saved)[:40],
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    assert read(saved).models == [ModelSpec(name="café", source="hf:a/b")]


@pytest.mark.parametrize(
    ("saved", "line", "cause"),
    [
        (CHAT.encode("cp1252"), 2, "Windows-1252"),
        (CHAT.replace("\n", "\r").encode("cp1252"), 2, "Windows-1252"),
        (CHAT.encode() + b"# caf\xe9\n", 4, "Windows-1252"),
        (CHAT.encode("utf-32"), 1, "UTF-32"),
        (CHAT.encode("utf-16-le"), 1, "no byte order mark"),
        ((CHAT.replace("\n", "\r\n") + "\x1a").encode("utf-16"), 4, "U+001A"),
        (CHAT.replace("  ", "\t"), 2, "no tab"),
        (CHAT.replace("    ", "\t").encode("utf-16"), 3, "no tab"),
        (CHAT + "\t\n", 4, "no tab"),
        (CHAT.replace("  ", "\xa0\xa0"), 2, "no-break space"),
        (CHAT.replace("    ", "\xa0   "), 3, "no-break space"),
        (CHAT.replace("name: ", "name:\xa0"), 2, "no-break space"),
        (CHAT.replace("- ", "-\xa0"), 2, "no-break space"),
        # Each of these is valid YAML that says something other than it seems to.
        (CHAT + "    env:\n      A: b\n      \xa0\xa0C: d\n", 6, "no-break space"),
        (CHAT + "    args:\n    - a\n     \xa0- b\n", 6, "no-break space"),
        (CHAT + "    args: [a,\xa0b]\n", 4, "no-break space"),
        (CHAT + "    api_key: hunter2\xa0# ours\n", 4, "no-break space"),
        (CHAT + "    api_key: hunter2\u200b\n", 4, "zero width space"),
        (CHAT + "    <<: {replicas: 1}\n    <<: {replicas: 2}\n", 5, "`<<` is repeated"),
    ],
    ids=lambda saved: ascii(saved)[-24:],
)
def test_what_is_not_repaired_is_refused_with_its_line_and_cause(saved, line, cause):
    said = refusal(saved)
    assert said.startswith(f"f.yaml, line {line}: ")
    assert cause in said
    assert "hunter2" not in said


def test_a_no_break_space_stays_in_quotes_in_a_comment_and_inside_a_phrase():
    [model] = read(CHAT + "    engine: vllm\n    args: ['\xa0', a\xa0b]  #\xa0why\n").models
    assert model.args == ["\xa0", "a\xa0b"]


def test_a_syntax_error_is_not_blamed_on_a_harmless_tab_or_space():
    assert "put commas" in refusal('{\n\t"a": "\xa0"\n\t"b": 1}')


def test_a_mistake_that_aliases_multiply_is_examined_only_a_few_times(monkeypatch):
    examined, resolve = [], problems._resolve
    monkeypatch.setattr(problems, "_resolve", lambda *given: examined.append(1) or resolve(*given))
    keys = ", ".join(f"k{n}" for n in range(100))
    said = refusal(f"x-a: &a {{{keys}}}\nmodels: [{'*a,' * 100}]")
    assert "line 1: unknown key `k0`" in said
    assert len(examined) < 1000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["", "\r\n"])
def test_keys_are_added_below_a_files_comments(encoding, end):
    longer = with_keys(f"state_dir: /a  # café{end}".encode(encoding), {"cache_dir": "/b"})
    assert read(longer, ServerConfig) == ServerConfig(state_dir="/a", cache_dir="/b")
    assert "# café" in longer.decode()


def test_scalars_mean_what_was_typed():
    agent = read(
        "node: no\nservers: [h]\nserve: no\nlabels: {rack: 07, at: 22:00, on: 1e3, x: null}", AgentConfig
    )
    assert (agent.node, agent.serve) == ("no", False)
    assert agent.labels == {"rack": "07", "at": "22:00", "on": "1e3", "x": "null"}
    assert read("engines: {vllm: {version: 0.30}}", ServerConfig).engines["vllm"].version == "0.30"
    [model] = read(CHAT + "    replicas: 010\n    profiles: [{args: [--temp, 0.70, off, '']}]").models
    assert (model.replicas, model.profiles[0].args) == (10, ["--temp", "0.70", "off", ""])


@pytest.mark.parametrize(
    "text", ["", "# nothing\n", "---\n", "listen:\ntimings:\nengines: ~\ncache_dir: null\n"]
)
def test_no_value_leaves_the_default(text):
    assert read(text, ServerConfig) == ServerConfig()


def test_a_list_with_no_items_is_empty():
    assert read("models:\n#  - name: chat\n").models == []


def test_a_relative_path_starts_from_the_file():
    assert read("state_dir: state", ServerConfig).state_dir == Path("/etc/x/state")


def test_a_path_that_cannot_exist_is_refused():
    assert "'~no-such-user' names no home" in refusal("state_dir: ~no-such-user/state", ServerConfig)
    assert "NUL" in refusal(r'state_dir: "a\0b"', ServerConfig)


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    text = "x-a: &a {source: 'hf:a/b', replicas: 2}\nx-b: &b {replicas: 3, context: 64, priority: 1}\n"
    [model] = read(text + "models:\n- priority: 5\n  <<: [*a, *b]\n  name: m").models
    assert model == ModelSpec(name="m", source="hf:a/b", replicas=2, context=64, priority=5)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("replica: 2", "unknown key `replica` in models[0]; did you mean `replicas`?"),
        ("contxt:", "unknown key `contxt` in models[0]; did you mean `context`?"),
        ("name: again", "`name` is repeated from line 2; keep one"),
        (
            "replicas: two",
            "models[0].replicas must be a whole number, or a mapping with keys such as `min` and `max`, "
            "not 'two'",
        ),
        ("replicas: -1", "models[0].replicas must be at least 0, not '-1'"),
        ("replicas: {min: 1}", "`max` is missing from models[0].replicas"),
        ("replicas: {min: 1, maxx: 2}", "unknown key `maxx` in models[0].replicas; did you mean `max`?"),
        ("replicas: {min: 3, max: 2}", "models[0].replicas: min (3) is above max (2)"),
        ("replicas: {max: x}", "models[0].replicas.max must be a whole number, not 'x'"),
        ("endpoints: http://h/v1", "models[0].endpoints must be a list, not 'http://h/v1'"),
        ("profiles: [{memory: 8}]", "models[0].profiles[0].memory: '8' needs a unit, such as 80GiB or 80 GB"),
        (
            "profiles: [{engine: tgi}]",
            "models[0].profiles[0].engine must be 'llamacpp', 'vllm' or 'sglang', not 'tgi'",
        ),
        ("context: !!python/object:os.system x", "tags are not read; quote a value that starts with !"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_fix(more, message):
    assert refusal(f"{CHAT}    {more}\n") == f"f.yaml, line 4: {message}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: `models` is missing"),
        ("- name: a", "line 1: the content must be a mapping with keys such as `models`, not a list"),
        ("zzz: 1", "line 1: unknown key `zzz`; the keys here are models"),
        ("models:\n- name: 'a\n  source: b\n", "line 2: not valid YAML"),
        ("models:\n- name: a\n   source: b\n", "line 3: not valid YAML"),
        (CHAT + "---\n" + CHAT, "line 5: a second document"),
        (b"GGUF\x03\x00", "line 1: the control character U+0003"),
        ("a:\n  b:\n\tc: 1\n", "line 3: YAML allows no tab here"),
        (f"```yaml\n{CHAT}```", "line 1: this ``` belongs to the page"),
        ("a: !%ed%a0%80 b\n", "line 1: a !tag here"),
        ("a: &a [*a]", "line 1: no &anchor above"),
        ("<<: {}\n" * 20_000, "line 2: `<<` is repeated"),
        ("[" * 100_000, " 40 deep"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)),
            "nested more than",
        ),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)),
            "500,000 values",
        ),
        ("#" * (4 * 2**20 + 1), "larger than 4 MiB"),
    ],
    ids=lambda text: ascii(text)[:20],
)
def test_a_broken_or_oversized_file_is_refused(text, message):
    assert message in refusal(text)


@pytest.mark.parametrize(
    "entry",
    [
        "api_key: two hunter2",
        "api_key: [hunter2]",
        "api_key: 'hunter2",
        "api_key: *hunter2",
        "api_key: !hunter2",
        "api_key: &hunter2",
        "api_key:hunter2",
        "api_key=hunter2",
        "api_key hunter2",
        "apikey: hunter2",
        "api_key: a, api_key: hunter2",
        "context: 1 api_key:hunter2",
        "source: 'ftp://me:hunter2@h'",
    ],
)
def test_no_error_shows_an_api_key(entry):
    assert "hunter2" not in refusal(f"models: [{{name: a, endpoints: ['http://h/v1'], {entry} }}]")


def test_the_api_gets_the_same_words_without_lines():
    with pytest.raises(ValidationError) as caught:
        ApplyRequest.model_validate({"models": [{"name": "a", "api_key": 12345}], "dryrun": True})
    assert (
        explain(caught.value, ApplyRequest)
        == "models[0].api_key must be text; unknown key `dryrun`; did you mean `dry_run`?"
    )


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.sampled_from(
    ["null", "~", "<<", "07", "\x85"]
)


@given(st.dictionaries(TEXT, TEXT), st.lists(TEXT), st.none() | TEXT, st.floats(0, 1e6))
def test_what_is_dumped_is_read_back_the_same(selector, args, gpu_class, power):
    profile = Profile(selector=selector, args=args, gpu_class=gpu_class, power=power, memory=2**30)
    assert read(dump(profile), Profile) == profile
    assert read(dump(profile.model_dump(mode="json")), Profile) == profile


PIECES = [
    "models",
    "name",
    "replicas",
    "max",
    "profiles",
    ": ",
    "\n",
    "  ",
    "- ",
    "<<",
    "&a ",
    "*a",
    *"\xa0\r\ufeff\x1a\t[]{},'\"?|~1",
]


@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_any_text_is_read_or_refused_in_words(pieces):
    with suppress(BadInput):
        assert isinstance(read("".join(pieces)), ModelsFile)
