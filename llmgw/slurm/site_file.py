"""Reading a site's own settings, which are in the form of slurm.conf.

Slurm is never given the text itself, only lines that are made from what is read here.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import ValidationError

from llmgw.proto.slurm_site import PARTITION_NAME, VALUE, Options, Partition, Site
from llmgw.slurm import site_keys
from llmgw.slurm.site_lines import is_yes, seconds, weighs_priority
from llmgw.util import host_lists
from llmgw.util.errors import BadInput

MOST_FAULTS = 20
_PAIR = re.compile(r'\s*(\w+)\s*=\s*(?:"([^"]*)"|(\S+))(?=\s|$)')
_GPUS = r"gres/gpu(:[a-z0-9_.-]+)?"
_ALWAYS_COUNTED = ("cpu", "mem", "node", "energy", "billing", "gres/gpu")
_RELIED_ON = {
    "sched_interval": ("=1", "sched_interval=1"),
    "batch_sched_delay": ("=0", "batch_sched_delay=0"),
    "bf_interval": ("=([1-9]|[12][0-9]|30)", "a bf_interval from 1 to 30"),
    "nohold_on_prolog_fail": ("", "nohold_on_prolog_fail"),
}
"""Of `SchedulerParameters`: what may follow each name, and that in words. A lent node must get its job soon."""


@dataclass(frozen=True)
class Setting:
    """One KEY=VALUE, and the line that it is on."""

    line: int
    key: str
    value: str


class _Fault(Exception):
    """What is wrong, and on which line."""

    def __init__(self, line: int, why: str) -> None:
        super().__init__(f"line {line}: {why}")
        self.line = line


def _refuse(setting: Setting, why: str) -> _Fault:
    return _Fault(setting.line, f"{setting.key[:80]} is refused: {why}")


def _statements(text: str) -> Iterator[list[tuple[int, str]]]:
    """Each is a line, with those that a backslash joins to it. Comments are gone."""
    parts = []
    for number, line in enumerate(re.split(r"\r*\n|\r", text.rstrip("\x1a")), 1):
        visible = "".join(each for each in line.partition("#")[0] if unicodedata.category(each) != "Cf")
        parts.append((number, visible.rstrip().removesuffix("\\")))
        if not visible.rstrip().endswith("\\"):
            yield parts
            parts = []
    yield parts


def _settings(parts: list[tuple[int, str]]) -> list[Setting]:
    text = "".join(part for _, part in parts).rstrip()
    line_at = [number for number, part in parts for _ in part]
    found, place = [], 0
    while place < len(text):
        rest = text[place:].lstrip()
        line = line_at[len(text) - len(rest)]
        if (pair := _PAIR.match(text, place)) is None:
            if rest.split()[0].lower() == "include":
                raise _refuse(
                    Setting(line, "Include", ""), site_keys.why_refused("include", in_partition=False)
                )
            raise _Fault(line, f"{rest[:60]!r} is not KEY=VALUE; a comment starts with #")
        found.append(Setting(line, pair[1], re.sub(r"\s*,\s*", ",", (pair[3] or pair[2]).strip())))
        place = pair.end()
    return found


def _check_value(setting: Setting) -> None:
    key, value = setting.key, setting.value
    if not value:
        raise _Fault(setting.line, f"{key} has no value; give one, or leave the key out")
    if key == "Nodes":
        return
    if odd := next((each for each in value if not re.match(VALUE, each)), None):
        raise _Fault(setting.line, f"the value of {key} cannot hold {odd!r}, as {value[:60]!r} does")
    if key in ("MaxTime", "DefaultTime") and seconds(value) is None:
        raise _refuse(
            setting, f"{value[:60]!r} is no time; write MINUTES, HH:MM:SS, DAYS-HH:MM:SS or INFINITE"
        )
    words = site_keys.WORDS.get(key, "")
    for word in value.split(",") if words else ():
        if word.lower() not in words.lower().split():
            raise _refuse(setting, f"Slurm would ignore {word[:60]!r}; use {', '.join(words.split())}")
    if key == "PreemptMode" and re.search("(?i)suspend|gang", value):
        raise _refuse(setting, "a suspended job keeps its GPUs, and would hold up a reclaim; use REQUEUE")
    for item in value.lower().split(",") if key == "SchedulerParameters" else ():
        name = item.partition("=")[0]
        if name in _RELIED_ON and not re.fullmatch(_RELIED_ON[name][0], item.removeprefix(name)):
            raise _refuse(setting, f"lending nodes relies on {_RELIED_ON[name][1]}; leave {item[:60]} out")
    if key == "AccountingStorageTRES" and not all(re.fullmatch(_GPUS, each) for each in value.split(",")):
        raise _refuse(setting, "it can add only types of GPU, such as gres/gpu:h100")


class _Reader:
    """Gathers a file's settings, and all that is wrong with them."""

    def __init__(self, built_in: str) -> None:
        self._built_in = built_in
        self._general: dict[str, Setting] = {}
        self._defaults: dict[str, Setting] = {}
        self._partitions: dict[str, dict[str, Setting]] = {}
        self._lines: dict[str, int] = {}
        self.faults: list[_Fault] = []

    def read(self, settings: list[Setting]) -> None:
        if not settings:
            return
        first = settings[0]
        if first.key.lower() == "partitionname":
            self._read_partition(first, settings[1:])
        elif first.key.lower() in ("nodename", "nodeset", "downnodes", "frontendname"):
            raise _refuse(first, site_keys.why_refused(first.key, in_partition=False))
        else:
            self._take(settings, self._general, in_partition=False)

    def _take(self, settings: list[Setting], into: dict[str, Setting], *, in_partition: bool) -> None:
        for given in settings:
            try:
                key = (site_keys.IN_PARTITIONS if in_partition else site_keys.GENERAL).get(given.key.lower())
                if key is None:
                    raise _refuse(given, site_keys.why_refused(given.key, in_partition=in_partition))
                setting = Setting(given.line, key, given.value)
                if key in into:
                    raise _Fault(given.line, f"{key} is set on line {into[key].line} already; keep one")
                _check_value(setting)
                into[key] = setting
            except _Fault as fault:
                self.faults.append(fault)

    def _read_partition(self, head: Setting, settings: list[Setting]) -> None:
        name, own, faults = head.value, dict[str, Setting](), len(self.faults)
        if not re.match(PARTITION_NAME, name):
            raise _Fault(head.line, f"{name[:80]!r} cannot name a partition; use letters, digits and . _ -")
        if name in self._partitions:
            raise _Fault(head.line, f"the partition {name} is on line {self._lines[name]} already; keep one")
        self._take(settings, own, in_partition=True)
        if name.upper() == "DEFAULT":
            self._defaults |= own
            return
        self._partitions[name], self._lines[name] = self._defaults | own, head.line
        if name != self._built_in and "Nodes" not in self._partitions[name] and len(self.faults) == faults:
            raise _Fault(head.line, f"the partition {name} has no nodes; add Nodes=ALL, or a list")

    def finish(self) -> Site:
        if self._defaults and self._built_in not in self._partitions:
            # Or the built-in partition would be a way round every limit.
            self._partitions[self._built_in] = self._defaults
        options = {key: setting.value for key, setting in self._general.items()}
        partitions = []
        for name, settings in self._partitions.items():
            try:
                partitions.append(_partition(name, settings))
            except _Fault as fault:
                self.faults.append(fault)
        self.faults += self._contradictions(options)
        return Site(options=options, partitions=partitions)

    def _contradictions(self, options: Options) -> Iterator[_Fault]:
        if weighs_priority(options) and options.get("PriorityType", "").lower() == "priority/basic":
            yield _refuse(self._general["PriorityType"], "priority/basic ignores the weights; leave it out")
        marks = [each["Default"] for each in self._partitions.values() if "Default" in each]
        for second in [mark for mark in marks if is_yes(mark.value)][1:2]:
            yield _refuse(second, "only one partition can be the default")
        counted = {*_ALWAYS_COUNTED, *options.get("AccountingStorageTRES", "").split(",")}
        for settings in (self._general, *self._partitions.values()):
            for key in ("PriorityWeightTRES", "TRESBillingWeights"):
                if key in settings and (why := _bad_weight(settings[key].value, counted)):
                    yield _refuse(settings[key], why)
            other = settings.get("Alternate")
            if other and other.value not in (*self._partitions, self._built_in):
                yield _refuse(other, f"there is no partition {other.value[:80]}")


def _bad_weight(weights: str, counted: set[str]) -> str | None:
    """slurmctld exits at such a one, and knows of GPUs only when it has its database."""
    for item in weights.split(","):
        kind, _, weight = item.partition("=")
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)[KMGTP]?", weight):
            return f"{item[:60]!r} is no weight; write them as in CPU=1,Mem=0.25G,GRES/gpu=16"
        if kind.lower() not in counted:
            typed = re.fullmatch(_GPUS, kind.lower())
            fix = f"add AccountingStorageTRES={kind.lower()}" if typed else "use CPU, Mem, Node or GRES/gpu"
            return f"Slurm does not count {kind[:60]}; {fix}"
    return None


def _partition(name: str, settings: dict[str, Setting]) -> Partition:
    options = {key: setting.value for key, setting in settings.items() if key != "Nodes"}
    usual, longest = (seconds(options.get(key, "")) for key in ("DefaultTime", "MaxTime"))
    if usual is not None and longest is not None and usual > longest:
        raise _refuse(settings["DefaultTime"], f"it is longer than the MaxTime of {name}")
    nodes = settings.get("Nodes")
    if nodes is None or nodes.value.upper() == "ALL":
        return Partition(name=name, options=options)
    try:
        return Partition(name=name, options=options, nodes=host_lists.expand(nodes.value))
    except BadInput as error:
        raise _refuse(nodes, str(error)) from None
    except ValidationError as error:
        raise _refuse(nodes, f"{str(error.errors()[0]['input'])[:80]!r} is not a node's name") from None


def parse(text: str, built_in: str) -> Site:
    """Raises `BadInput` with every fault. `built_in` names the partition that llmgw makes."""
    reader = _Reader(built_in)
    for parts in _statements(text):
        try:
            reader.read(_settings(parts))
        except _Fault as fault:
            reader.faults.append(fault)
    site = reader.finish()
    faults = list(dict.fromkeys(map(str, sorted(reader.faults, key=lambda fault: fault.line))))
    if len(faults) > MOST_FAULTS:
        faults[MOST_FAULTS:] = [f"and {len(faults) - MOST_FAULTS} more"]
    if faults:
        raise BadInput("\n".join(faults))
    if site == Site():
        raise BadInput(
            "the file has no settings; `llmgw ctl slurm config remove` takes the present ones away"
        )
    return site


def line_of(complaint: str, text: str) -> int | None:
    """The line of a file that `parse` took, if Slurm's complaint clearly names one of its settings."""

    def names(word: str) -> bool:
        return bool(re.search(rf"(?<![\w.-]){re.escape(word)}(?![\w-])", complaint, re.IGNORECASE))

    settings = [setting for parts in _statements(text) for setting in _settings(parts)]
    by_key = {each for each in settings if each.key.lower() != "partitionname" and names(each.key)}
    # A short value, such as ALL or a node's name, may be any word of the sentence.
    by_value = {each for each in settings for item in each.value.split(",") if len(item) > 3 and names(item)}
    lines = {each.line for each in (by_key & by_value) or by_key or by_value}
    return lines.pop() if len(lines) == 1 else None
