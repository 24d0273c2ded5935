"""Tells Temporal which activities ended with the last process, so that none waits for its heartbeat's time-out."""

import hashlib
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from llmgw.util.files import private_dir

WHY = "its server or agent restarted, or stopped answering"
PATIENCE = timedelta(seconds=30)


class _Noting(ActivityInboundInterceptor):
    """Keeps an activity's token in a file for as long as it runs."""

    def __init__(self, next: ActivityInboundInterceptor, folder: Path) -> None:
        super().__init__(next)
        self._folder = folder

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        if (info := activity.info()).is_local:
            return await super().execute_activity(input)
        file = self._folder / hashlib.sha256(info.task_token).hexdigest()
        # A full disk must not stop the activity. Without the file, only its retry comes later.
        with suppress(OSError):
            private_dir(self._folder)
            file.touch(0o600)
            file.write_bytes(info.task_token)
        try:
            return await super().execute_activity(input)
        finally:
            # Word of an activity that a shutdown ends may not reach Temporal, so the next worker sends it too.
            if not activity.is_worker_shutdown():
                with suppress(OSError):
                    file.unlink()


class Interrupted(Interceptor):
    """Notes a worker's running activities on disk, and fails those that an earlier worker has left."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Noting(next, self._folder)

    def left(self) -> dict[Path, bytes]:
        """To be asked before the next worker starts."""
        found = {}
        with suppress(OSError):
            for file in self._folder.iterdir():
                found[file] = file.read_bytes()
        return found

    async def fail(self, client: Client, left: dict[Path, bytes]) -> None:
        error = ApplicationError(WHY, category=ApplicationErrorCategory.BENIGN)
        for file, token in left.items():
            # Temporal may have timed it out already, and otherwise will.
            with suppress(RPCError, ValueError):
                await client.get_async_activity_handle(task_token=token).fail(error, rpc_timeout=PATIENCE)
            with suppress(OSError):
                file.unlink()
