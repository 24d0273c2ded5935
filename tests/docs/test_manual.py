"""The manual against the product: its generated pages, links, commands, flags and examples."""

import json
import re
import shlex

import pytest

from llmgw.config import yamlfile
from llmgw.config.fleet_file import FleetFile
from llmgw.config.server import ServerConfig
from llmgw.proto.desired import ClusterFile
from scripts import make_docs
from tests.support.places import CHECKOUT

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
WRITTEN = [page for page in PAGES if not page.read_text().startswith(make_docs.NOTICE)]
COMMANDS = dict(make_docs.commands())
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
OTHER_PROGRAMS_FLAGS = {
    *("--gres", "--mem", "--no-requeue", "--open-mode", "--time", "--user"),  # Slurm
    *(
        "--brief",
        "--during",
        "--faults",
        "--lasting",
        "--profile",
        "--seed",
        "--together",
    ),  # faults and benchmarks
    *("--cacert", "--preserve-env", "--strict", "--web", "--upgrade", "--again"),  # curl, sudo and tools
}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(CHECKOUT)))


def prose(page):
    return FENCED.sub("", page.read_text())


def blocks(page, language):
    return [body for kind, body in FENCED.findall(page.read_text()) if kind == language]


def code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link within the checkout, as its file and its anchor."""
    for target in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def exists(file, anchor):
    return file.exists() and (not anchor or anchor in anchors(file))


def options(command):
    return {name: each for each in command.params for name in (*each.opts, *each.secondary_opts)}


def mistake(line):
    """The first word after `llmgw` that is neither a subcommand, an option nor an argument."""
    path, words = "llmgw", iter(shlex.split(line, comments=True))
    for word in words:
        if re.fullmatch(r"-{1,2}[a-z].*", word):
            option = options(COMMANDS[path]).get(word.partition("=")[0])
            if option is None and word != "--help":
                return f"`{path}` has no option {word}"
            if option and not option.is_flag and "=" not in word:
                next(words, None)
        elif f"{path} {word}" in COMMANDS:
            path = f"{path} {word}"
        elif hasattr(COMMANDS[path], "commands"):
            return f"`{path}` has no command {word}"
        elif not any(each.param_type_name == "argument" for each in COMMANDS[path].params):
            return f"`{path}` takes no argument, but gets {word}"
    return None


def command_lines(page):
    """What follows `llmgw` in each command, also where the text leaves out `llmgw` or `llmgw ctl`."""
    spans = code_spans(page)
    for line in [*spans, *"\n".join(blocks(page, "sh")).splitlines()]:
        yield from re.findall(r"(?:^|[ (])llmgw ([^|&;<>)]+)", line.partition(" #")[0])
    for span in spans:
        first, _, rest = span.partition(" ")
        if rest and f"llmgw {first}" in COMMANDS:
            yield span
        elif rest and f"llmgw ctl {first}" in COMMANDS:
            yield f"ctl {span}"


def test_the_generated_pages_are_up_to_date():
    pages = make_docs.pages()
    assert set(pages) == set(PAGES) - set(WRITTEN)
    assert [file.name for file, text in pages.items() if file.read_text() != text] == [], "run `make docs`"


@each(PAGES)
def test_links_lead_somewhere(page):
    assert [f"{file}#{anchor}" for file, anchor in links(page) if not exists(file, anchor)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


def test_the_source_names_only_pages_that_exist():
    folders = ("llmgw", "tests", "scripts", "benchmarks", "deploy")
    files = [*CHECKOUT.glob("*"), *(file for folder in folders for file in (CHECKOUT / folder).rglob("*"))]
    named = {
        (file.relative_to(CHECKOUT), path, anchor)
        for file in files
        if file.is_file() and file.suffix in ("", ".py", ".sh", ".yml", ".yaml", ".html", ".toml", ".js")
        for path, anchor in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text(errors="replace"))
    }
    assert named
    assert [(file, path) for file, path, anchor in named if not exists(CHECKOUT / path, anchor)] == []


@each(WRITTEN)
def test_commands_exist(page):
    assert [found for line in command_lines(page) if (found := mistake(line))] == []


@pytest.mark.parametrize(
    "line", ["ctl drian gpu01", "ctl drain gpu01 --gracefully", "ctl --admin host:1 nodse", "ctl status now"]
)
def test_a_wrong_command_is_noticed(line):
    assert mistake(line)


def test_flags_that_stand_alone_exist():
    known = {"--help", *OTHER_PROGRAMS_FLAGS}
    known |= {name for command in COMMANDS.values() for name in options(command)}
    for file in (CHECKOUT / "llmgw" / "engines").glob("*/flags.json"):
        known |= set(json.loads(file.read_text())["flags"])
    named = {
        (page.name, flag)
        for page in WRITTEN
        for span in code_spans(page)
        for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", span)
    }
    assert named
    assert sorted((page, flag) for page, flag in named if flag not in known) == []


@pytest.mark.parametrize("example", [example for page in WRITTEN for example in blocks(page, "yaml")])
def test_yaml_examples_are_accepted(example):
    if example.startswith("    "):
        example = f"models:\n  - name: a\n    source: hf:a/b\n{example}"
    kind = {"models": ClusterFile, "nodes": FleetFile}.get(example.partition(":")[0], ServerConfig)
    assert yamlfile.parse(example.encode(), kind, name="example").model_fields_set
