"""One run of the engine: a process group, and the pipe that its output comes through."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from llmgw.proto.runner import ENGINE_SOCKET, SPEC_FILE, RunnerSpec
from llmgw.runner import confine
from llmgw.runner.leftovers import kill_group, kill_strays, mark_of
from llmgw.runner.log import EngineLog
from llmgw.runner.ports import Ports
from llmgw.runner.redaction import Redactor
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

PIPE_SIZE = 64 * 1024


class Engine:
    """Starts one run of an engine, copies its output to the log, and ends all of its processes."""

    def __init__(self, spec: RunnerSpec, folder: Path, output: EngineLog, ports: Ports) -> None:
        self._loop = asyncio.get_running_loop()
        self._output, self._folder = output, folder
        self._redactor = Redactor({name: spec.env[name] for name in spec.secrets if name in spec.env})
        # A killed engine leaves its socket behind, and the next could not bind it.
        (folder / spec.workdir / ENGINE_SOCKET).unlink(missing_ok=True)
        # -I, or root would import from the working directory, which is the engine's to write.
        wrapper = [sys.executable, "-I", "-S", confine.__file__, str(folder / SPEC_FILE)]
        # The wrapper runs as root, so it adds the model's own variables, such as LD_PRELOAD, only at its end.
        held_back = spec.secrets if spec.confinement else []
        env = {name: value for name, value in spec.env.items() if name not in held_back}
        popen: Callable[..., subprocess.Popen[Any]] = partial(
            subprocess.Popen,
            wrapper + spec.command if spec.confinement else spec.command,
            cwd=folder / spec.workdir,
            env=env | mark_of(folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
            # The socket has no other protection: whoever can open it skips the certificates and the keys.
            umask=0o077,
        )
        self._process = ports.start(popen)
        assert self._process.stdout is not None
        self._pipe = self._process.stdout
        self.pid = self._process.pid
        self.started = psutil.Process(self.pid).create_time()
        os.set_blocking(self._pipe.fileno(), False)
        self._loop.add_reader(self._pipe.fileno(), self._copy_output)
        # Left unreaped, the engine keeps its pid, so a signal to the group cannot reach a stranger.
        self.exited: asyncio.Future[Any] = self._loop.run_in_executor(
            None, os.waitid, os.P_PID, self.pid, os.WEXITED | os.WNOWAIT
        )

    def _copy_output(self) -> bool:
        try:
            data = os.read(self._pipe.fileno(), PIPE_SIZE)
        except BlockingIOError:
            return False
        if data:
            self._output.append(self._redactor.feed(data))
        else:
            self._loop.remove_reader(self._pipe.fileno())
        return bool(data)

    def terminate(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGTERM)

    async def kill(self) -> int:
        """Returns the exit code once all its processes are gone, however long that takes."""
        # By pid as well, for an engine that has moved itself to another group.
        os.kill(self.pid, signal.SIGKILL)
        while True:
            try:
                await asyncio.to_thread(kill_group, self.pid)
                await asyncio.to_thread(kill_strays, self._folder, descendants=True)
                break
            except Unavailable as error:
                log.warning("%s", error)
                await asyncio.sleep(5)
        await asyncio.wait([self.exited])
        # Bounded, because the pipe may have been handed to a process that is not the engine's.
        for _ in range(16):
            if not self._copy_output():
                break
        self._loop.remove_reader(self._pipe.fileno())
        self._pipe.close()
        self._output.append(self._redactor.finish())
        code = self._process.wait()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        return code
