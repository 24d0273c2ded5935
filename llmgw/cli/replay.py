"""`llmgw plan --replay`: what lending by demand would have done with a recorded load."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from llmgw.cli import replay_chart, svg
from llmgw.cli.config import read_source
from llmgw.cli.output import say, show, show_json
from llmgw.config import load_file
from llmgw.config.fleet_file import FleetFile
from llmgw.placement.replay import replay
from llmgw.proto.fleet import Fleet
from llmgw.proto.models import ModelSpec
from llmgw.proto.slurm_auto import AutoSettings, RecordedLoad, Replay
from llmgw.util.errors import BadInput
from llmgw.util.readable import count, few, format_duration


def run(
    file: FleetFile,
    fleet: Fleet,
    path: Path,
    settings: AutoSettings,
    load_time: float,
    chart: Path | None,
    as_json: bool,
) -> None:
    if not (fleet.models and any(node.gpus for node in fleet.nodes)):
        raise BadInput(
            "a replay needs nodes with `gpus`, and models with `profiles`; add them to the fleet file"
        )
    if chart:
        svg.check(chart)
    specs = {entry.name: entry.replayed for entry in file.models if not entry.endpoints}
    load = _read(path, specs, [entry.name for entry in file.models if entry.endpoints])
    result = replay(fleet, specs, load, settings, load_time)
    terms = _terms(result, settings, load_time)
    if as_json:
        show_json(result.model_dump(mode="json"))
    else:
        _show(terms, {"Slurm gains": _gains(result), "Inference loses": _losses(result)})
    if chart:
        captions = [terms, f"Slurm gains {_gains(result)[0]}. Inference loses {_losses(result)[0]}."]
        svg.save(chart, replay_chart.draw(result.samples, load.times[0], result.seconds, captions))


def _read(path: Path, specs: Mapping[str, ModelSpec], routed: Sequence[str]) -> RecordedLoad:
    content, name = read_source(path, load_file.MAX_BYTES)
    load, warnings = load_file.parse(content, specs, name=name, ignored=routed)
    for warning in warnings:
        say(f"warning: {name}: {warning}")
    if fixed := [model for model, spec in specs.items() if not spec.range and any(load.models[model])]:
        say(
            f"warning: the load of {few(fixed)} changes nothing, since `replicas` is a number; "
            "to scale on load, write a range such as `replicas: {min: 1, max: 8}`"
        )
    return load


def _amount(number: float) -> str:
    """Whatever is above zero is never rounded to it."""
    return f"{number:,.0f}" if number >= 10 else f"{float(f'{number:.2g}'):f}".rstrip("0").rstrip(".")


def _percent(part: float, whole: float) -> str:
    return f"{_amount(100 * part / whole if whole else 0)}%"


def _gpus(result: Replay) -> int:
    return max(sample.total for sample in result.samples)


def _terms(result: Replay, settings: AutoSettings, load_time: float) -> str:
    spare = "" if settings.spare_gpus is None else f", {count(settings.spare_gpus, 'spare GPU')}"
    return (
        f"{format_duration(result.seconds)} of load on {count(_gpus(result), 'GPU')}, with "
        f"{format_duration(settings.notice)} of notice{spare} and {format_duration(load_time)} to load a replica."
    )


def _gains(result: Replay) -> list[str]:
    if not result.loans:
        return ["nothing: no node could be spared"]
    share = _percent(result.lent_gpu_hours, _gpus(result) * result.seconds / 3600)
    jobs = f"{count(result.job_hours, 'one-node job')} of an hour"
    if possible := result.possible_job_hours:
        jobs += f", {_percent(result.job_hours, possible)} of the {possible:,} that the unneeded nodes had time for"
    return [
        f"{_amount(result.lent_gpu_hours)} GPU-hours, {share} of the fleet's",
        jobs,
        f"in {count(len(result.loans), 'loan')}, with {count(result.requeues, 'job')} requeued",
    ]


def _losses(result: Replay) -> list[str]:
    needed = f"{_amount(result.needed_gpu_hours)} that it needed"
    if not result.short_gpu_hours:
        return [f"no GPU-hours of the {needed}"]
    share = _percent(result.short_gpu_hours, result.needed_gpu_hours)
    lines = [
        f"{_amount(result.short_gpu_hours)} GPU-hours, {share} of the {needed}",
        f"its longest shortage lasts {format_duration(result.longest_shortage)}",
    ]
    if beyond := sum(max(0, (sample.needed or 0) - sample.total) for sample in result.samples) / 60:
        lines.append(
            f"{_amount(beyond)} of those GPU-hours are beyond the whole fleet, and lost with no lending too"
        )
    return lines


def _show(terms: str, sides: Mapping[str, list[str]]) -> None:
    show(terms)
    for heading, lines in sides.items():
        show(f"\n{heading}")
        for line in lines:
            show(f"  {line}")
