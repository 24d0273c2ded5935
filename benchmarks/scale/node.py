"""A simulated node. On the wire it is an agent: its own certificate, two connections, the same messages as often."""

import asyncio
import random
import time

import grpc
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api

from llmgw import __version__
from llmgw.clients.channel import dial
from llmgw.host.inventory import Intervals
from llmgw.proto import agent_api, calls
from llmgw.proto.calls import NAMESPACE, ShardLaunch, ShardStop, node_queue
from llmgw.proto.maintenance import CONFIRM_EMPTY, Leftovers
from llmgw.proto.reports import (
    REPORT_EVERY,
    Gpu,
    GpuLoad,
    Health,
    InstalledEngine,
    Load,
    Machine,
    NodeReport,
    ShardReport,
)
from llmgw.proto.runner import RunnerStatus
from llmgw.util.tasks import pause

GPUS = 8
POLL_PATIENCE = 70
_SERVICE = "/temporal.api.workflowservice.v1.WorkflowService/"
_NOTHING = Payloads(payloads=[Payload(metadata={"encoding": b"binary/null"})])


def _machine(name, labels):
    gpus = [
        Gpu(
            index=index,
            minor=index,
            uuid=f"GPU-{random.Random(f'{name}/{index}').getrandbits(144):036x}",
            name="NVIDIA H100 80GB HBM3",
            gpu_class="h100",
            compute_capability="9.0",
            memory=80 * 2**30,
            power_limit=700,
        )
        for index in range(GPUS)
    ]
    return Machine(
        release=__version__,
        address="127.0.0.1",
        platform="linux-64",
        glibc="2.36",
        cpus=128,
        memory=2**40,
        gpus=gpus,
        driver_version="580.65.06",
        cuda_version="13.0",
        labels=labels,
        base_power=800,
        machine_id=name,
        features=[CONFIRM_EMPTY.name],
        boot_id=name,
    )


def _loads():
    """The worst case: each look at the GPUs finds another draw. They are made once for all nodes."""
    draw = random.Random(0).uniform
    return [
        Load(
            foreign_memory=int(draw(4e9, 5e9)),
            gpus=[
                GpuLoad(index=n, power_draw=round(draw(70, 120), -1), foreign_memory=0) for n in range(GPUS)
            ],
            power=round(draw(1400, 1700)),
        )
        for _ in range(64)
    ]


_LOADS = _loads()


class Node:
    """Its engine is already installed, it has the weights, and an engine loads and stops at once."""

    def __init__(self, name, labels, credentials, server, runner_port):
        self.name = name
        self.credentials = credentials
        self.shards = {}
        self.reported = False
        self.dead = False
        self._answered, self._never = asyncio.Event(), asyncio.Event()
        self.broken = []
        """Why a stream or a poll ended in an error."""
        self._server = server
        self._port = runner_port
        self._fixed = {
            "machine": _machine(name, labels),
            "health": Health(),
            "engines": {"llamacpp": InstalledEngine(version="9222", supplied=True)},
        }
        self._changed = asyncio.Event()

    async def run(self):
        await asyncio.gather(self._again_and_again(self._report), self._again_and_again(self._work))

    async def die(self):
        """Just after its next report. It closes nothing, and neither it nor its runners answer any more."""
        self._answered.clear()
        await self._answered.wait()
        self.dead, self.shards = True, {}
        return time.monotonic()

    async def hang_if_dead(self):
        if self.dead:
            await self._never.wait()

    async def _again_and_again(self, job):
        while True:
            try:
                async with dial(self._server, self.credentials) as channel:
                    await job(channel)
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError, EOFError) as error:
                self.broken.append(
                    error.details() if isinstance(error, grpc.aio.AioRpcError) else repr(error)
                )
            await asyncio.sleep(1)

    async def _report(self, channel):
        call, sent = channel.stream_stream(agent_api.REPORT)(), None
        revocations = channel.unary_stream(agent_api.REVOCATIONS)(b"{}")
        await revocations.read()
        clock, phase, load = asyncio.get_running_loop().time, random.uniform(0, len(_LOADS)), None
        # Real agents did not all start in the same instant.
        wait, every = random.uniform(0, REPORT_EVERY), REPORT_EVERY
        while True:
            await self.hang_if_dead()
            began, shards, earlier = clock(), dict(self.shards), load
            load = _LOADS[int(began / Intervals.gpus + phase) % len(_LOADS)]
            report = NodeReport(
                load=None if load is earlier else load,
                shards=None if shards == sent else shards,
                **(self._fixed if sent is None else {}),
            )
            await call.write(report.model_dump_json(exclude_none=True).encode())
            if not isinstance(reply := await call.read(), bytes):
                raise EOFError("the agent API closed the stream")
            if reply:
                every = agent_api.DesiredState.model_validate_json(reply).report_every
            sent, self.reported = shards, True
            self._answered.set()
            for id, shard in shards.items():
                if shard.status.state == "loading" and id in self.shards:
                    self.show(id, shard.model, shard.gpus, "ready")
            await pause(self._changed, began + wait - clock())
            wait = every

    def show(self, id, model, gpus, state):
        status = RunnerStatus(state=state, runner_pid=1, port=self._port)
        self.shards[id] = ShardReport(model=model, gpus=gpus, status=status)
        self._changed.set()

    async def _work(self, channel):
        def ask(method, request):
            call = channel.unary_unary(_SERVICE + method)
            return call(request.SerializeToString(), timeout=POLL_PATIENCE)

        await ask("GetSystemInfo", api.GetSystemInfoRequest())
        await ask("DescribeNamespace", api.DescribeNamespaceRequest(namespace=NAMESPACE))
        poll = api.PollActivityTaskQueueRequest(
            namespace=NAMESPACE, identity=self.name, task_queue=TaskQueue(name=node_queue(self.name))
        )
        while True:
            task = api.PollActivityTaskQueueResponse.FromString(await ask("PollActivityTaskQueue", poll))
            await self.hang_if_dead()
            if not task.task_token:
                continue
            result = self._do(task.activity_type.name, task.input.payloads[0].data)
            done = api.RespondActivityTaskCompletedRequest(task_token=task.task_token, result=result)
            try:
                await ask("RespondActivityTaskCompleted", done)
            except grpc.aio.AioRpcError as error:
                # Its workflow has moved on, or the attempt has timed out.
                if error.code() != grpc.StatusCode.NOT_FOUND:
                    raise

    def _do(self, activity, argument):
        if activity == CONFIRM_EMPTY.name:
            answer = Leftovers(found=list(self.shards)).model_dump_json().encode()
            return Payloads(payloads=[Payload(metadata={"encoding": b"json/plain"}, data=answer)])
        if activity == calls.START_SHARD.name:
            shard = ShardLaunch.model_validate_json(argument).shard
            if shard.replica not in self.shards:
                taken = {gpu for other in self.shards.values() for gpu in other.gpus}
                assert taken.isdisjoint(shard.gpus), f"a GPU of {self.name} was given twice"
                self.show(shard.replica, shard.model, shard.gpus, "loading")
        elif activity == calls.STOP_SHARD.name:
            self.shards.pop(ShardStop.model_validate_json(argument).replica, None)
            self._changed.set()
        else:
            assert activity == calls.FETCH_WEIGHTS.name, f"a simulated node cannot {activity}"
        return _NOTHING
