"""`llmgw doctor`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llmgw.cli.config import AGENT_CONFIG, JsonOption, read_file
from llmgw.cli.output import one_line, say, show, show_json, show_table
from llmgw.util.readable import count

if TYPE_CHECKING:
    from llmgw.proto.doctor import Findings


def doctor(
    nvidia_smi: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The program, where it is not on PATH.")
    ] = None,
    ib_root: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where adapters are listed: /sys/class/infiniband.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"The node's agent.yaml. Default: {AGENT_CONFIG}.")
    ] = None,
    accept_gpus: Annotated[
        bool, typer.Option("--accept-gpus", help="Take the present GPUs and their ECC counts as healthy.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check whether this machine is fit to be a node."""
    from llmgw.agent.ledger import Ledger
    from llmgw.host.doctor import examine
    from llmgw.host.health import BaselineFile
    from llmgw.host.nvidia import Smi
    from llmgw.proto.agent_config import AgentConfig, MachineSettings
    from llmgw.proto.doctor import Expectations
    from llmgw.util.errors import BadInput

    file = config or (AGENT_CONFIG if os.access(AGENT_CONFIG, os.R_OK) else None)
    node = read_file(file, AgentConfig) if file else None
    flags = {"nvidia_smi": nvidia_smi, "ib_root": ib_root}
    settings = (node or MachineSettings()).model_copy(
        update={name: path.absolute() for name, path in flags.items() if path}
    )
    if accept_gpus:
        if node is None:
            raise BadInput(
                f"--accept-gpus needs the node's settings, and {AGENT_CONFIG} cannot be read; "
                "run it on the node with sudo, or give its agent.yaml with --config"
            )
        reading = Smi(settings.nvidia_smi).read(60)
        accepted = BaselineFile(node.data_dir).accept(reading, Ledger(node.data_dir).read().held_gpus())
        say(f"Accepted {count(len(accepted), 'GPU')}. A running agent notices at its next poll.")
    findings = examine(Expectations(config=node, needs_systemd=False), settings)
    if as_json:
        show_json(findings.model_dump(mode="json"))
    else:
        _show(findings, named=bool(settings.fabrics))
    if any(check.level == "problem" for check in findings.checks):
        raise typer.Exit(1)


def _show(findings: "Findings", named: bool) -> None:
    for check in findings.checks:
        show(f"{check.level:<8} {check.name:<9} {one_line(check.detail)}")
        if check.fix:
            show(f"{'':<18} Fix: {one_line(check.fix)}")
    if findings.gpus:
        show("")
        show_table(
            ("GPU", "MINOR", "MEMORY (MiB)", "LIMIT (W)", "UUID"),
            [(gpu.name, gpu.minor, gpu.memory_mib, gpu.power_limit_w, gpu.uuid) for gpu in findings.gpus],
        )
    if findings.fabrics and not named:
        show("\nSuggested for `llmgw node add`. Give nodes the same name only if they share the network:")
        for fabric in findings.fabrics:
            show(f"  --fabric {fabric.name}:{','.join(fabric.adapters)}  # {one_line(fabric.description)}")
