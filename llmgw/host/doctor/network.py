"""The way to the server, the engines' ports, and the RDMA adapters."""

import socket
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from llmgw.host.adapters import Port
from llmgw.host.doctor.levels import ok, problem, warning
from llmgw.host.network import management_address
from llmgw.host.private_ports import private_sockets, sockets_open_to
from llmgw.host.socket_hook import hooked_thread
from llmgw.proto.address import Address
from llmgw.proto.agent_config import MachineSettings
from llmgw.proto.doctor import Check, FabricSuggestion
from llmgw.proto.ports import PortRange
from llmgw.proto.runner import STATUS_FILE, RunnerStatus
from llmgw.util.errors import Unavailable
from llmgw.util.tasks import in_background

TIMEOUT = 4.0


def _why_unreachable(server: str) -> str | None:
    try:
        socket.create_connection(Address.parse(server), TIMEOUT).close()
    except (OSError, UnicodeError) as error:
        return str(getattr(error, "strerror", None) or error)
    return None


def server(settings: MachineSettings, servers: list[str]) -> Check:
    if not servers:
        return ok("server", "not checked, since there is no agent.yaml to name one")
    # In threads, because no timeout covers a look-up in DNS.
    attempts = {each: in_background(partial(_why_unreachable, each)) for each in servers}
    wait(attempts.values(), TIMEOUT)
    causes = {each: tried.result() if tried.done() else "timed out" for each, tried in attempts.items()}
    reached = [each for each, cause in causes.items() if not cause]
    failures = "; ".join(f"cannot connect to {each}: {cause}" for each, cause in causes.items() if cause)
    fix = "Check that the server runs and that no firewall blocks its port, or give another address with --server"
    if not reached:
        return problem("server", failures, fix)
    choose = "Give an address of this machine with --mgmt-addr, or its interface with --mgmt-if"
    try:
        address = management_address(settings, reached[0])
    except Unavailable as error:
        return problem("server", str(error), choose)
    try:
        family, kind, _, _, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as trial:
            trial.bind(place)
    except (OSError, UnicodeError) as error:
        return problem(
            "server", f"runners cannot listen on the management address {address}: {error}", choose
        )
    detail = f"reached {', '.join(reached)}; gateways will reach this node at {address}"
    return warning("server", f"{detail}; {failures}", fix) if failures else ok("server", detail)


def runner_ports(settings: MachineSettings, data_dir: Path) -> Check:
    """A runner keeps its port for as long as it lives, whatever release or setting it began under."""
    ports, outside = PortRange.parse(settings.runner_ports), []
    with suppress(PermissionError):
        for file in sorted(data_dir.glob(f"replicas/*/{STATUS_FILE}")):
            with suppress(OSError, ValidationError):
                port = RunnerStatus.model_validate_json(file.read_bytes()).port
                if port not in ports.numbers:
                    outside.append(f"{file.parent.name} on {port}")
    if outside:
        return warning(
            "runners",
            f"these still listen outside {ports}: {', '.join(outside)}",
            "Keep their ports open, or replace them with `llmgw ctl drain` and `llmgw ctl uncordon`",
        )
    return ok("runners", f"servers and gateways must reach TCP {ports}")


def engine_ports(left_open: bool) -> Check:
    if left_open:
        return ok("ports", "the engines' TCP ports are left to your firewall, by `open_engine_ports`")
    trials = {"no replica on several nodes can start, and ": sockets_open_to([]), "": private_sockets([])}
    for loss, sockets in trials.items():
        try:
            hooked_thread(sockets).shutdown()
        except OSError as error:
            return warning(
                "ports",
                f"this user cannot filter an engine's sockets ({error.strerror}), so {loss}"
                "vLLM and SGLang on one node can call no other machine",
                "Run as root, on Linux 5.9 or later with seccomp and TCP-MD5; or close the engines' ports with "
                "your own firewall, and set `open_engine_ports: true` in agent.yaml",
            )
    return ok("ports", "the engines' TCP ports can be closed")


def adapters(settings: MachineSettings, ports: list[Port], suggested: list[FabricSuggestion]) -> Check:
    present = list(dict.fromkeys(port.adapter for port in ports))
    active = {port.adapter for port in ports if port.active}
    wanted = [(fabric, adapter) for fabric, listed in settings.fabrics.items() for adapter in listed]
    if absent := [f"{adapter} of fabric {fabric}" for fabric, adapter in wanted if adapter not in present]:
        return problem(
            "adapters",
            f"there is no adapter {', '.join(absent)}; this machine has {', '.join(present) or 'none'}",
            "Correct --fabric, or load the adapter's driver",
        )
    if down := [f"{adapter} of fabric {fabric}" for fabric, adapter in wanted if adapter not in active]:
        fix = "Check the cable, the switch and the subnet manager; `ibstat` shows each port's state"
        return warning("adapters", f"no port is active on {', '.join(down)}", fix)
    if settings.ib_root and not settings.ib_root.is_dir():
        return warning("adapters", f"{settings.ib_root} is not a folder", "Correct --ib-root")
    parts = [f"{', '.join(each.adapters)}: {each.description}" for each in suggested]
    if others := [name for name in present if not any(name in each.adapters for each in suggested)]:
        parts.append(f"{', '.join(others)}: no active InfiniBand or RoCE port")
    return ok("adapters", "; ".join(parts) or "no RDMA adapter")
