"""Starts an engine with its TCP ports closed to all but its own replica. It unpickles what arrives on them."""

import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from llmgw.engines.registry import ENGINES
from llmgw.host.network import interface_addresses
from llmgw.host.private_ports import enter_network_namespace, private_sockets, sealed_sockets, sockets_open_to
from llmgw.host.socket_hook import hooked_thread
from llmgw.proto.runner import RunnerSpec
from llmgw.util.errors import Refused


class CannotClose(Refused):
    """This machine has no way to close an engine's TCP ports."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"this node cannot close the engine's TCP ports ({cause}), and whoever reaches them can run code. "
            "Run the agent as root, on Linux 5.9 or later with seccomp; or close them with your own firewall, and set "
            "`open_engine_ports: true` in agent.yaml"
        )


class Ports:
    """Starts an engine so that only its own replica can reach its TCP ports."""

    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        self._thread: ThreadPoolExecutor | None = None

    def start(self, popen: Callable[..., "subprocess.Popen[bytes]"]) -> "subprocess.Popen[bytes]":
        spec, engine = self._spec, ENGINES.get(self._spec.engine)
        if spec.open_ports or not (engine and engine.command.OPENS_PORTS):
            return popen()
        try:
            self._thread = self._thread or self._hook()
        except OSError as error:
            if spec.rank is not None:
                raise CannotClose(error.strerror or str(error)) from None
            try:
                # On one node it can do without a network.
                return popen(preexec_fn=enter_network_namespace)
            except subprocess.SubprocessError:
                raise CannotClose(f"{error.strerror}, and no network namespace") from None
        return self._thread.submit(popen).result()

    def _hook(self) -> ThreadPoolExecutor:
        own = [address for addresses in interface_addresses().values() for address in addresses]
        if self._spec.rank is not None:
            # Signatures would slow the traffic between nodes, and this node's users reach the other ranks anyway.
            return hooked_thread(sockets_open_to([*own, *self._spec.peers]))
        try:
            return hooked_thread(private_sockets(own))
        except OSError:
            return hooked_thread(sealed_sockets())
