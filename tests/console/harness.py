"""The real admin application over a seeded store, and the console under Textual's pilot."""

import asyncio
import socket
import threading
import time
from contextlib import asynccontextmanager

import uvicorn

from llmgw.cli.client import connect
from llmgw.cli.console.app import Console
from llmgw.cli.console.link import Link
from llmgw.control.slurm import cluster as slurm
from llmgw.proto.reports import Gpu
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_node import Hardware, ObservedState, SlurmReport
from tests.support.admin import app_for
from tests.support.cluster import free_port
from tests.support.stored import add_model, add_node, reconcile, serve_all
from tests.support.waiting import until

NEVER = 3600


def add_nodes(db, count, gpus=1):
    for number in range(1, count + 1):
        cards = [
            Gpu(index=i, minor=i, uuid=f"GPU-{number}-{i}", gpu_class="h100", memory=2**36, power_limit=700)
            for i in range(gpus)
        ]
        labels = {"llmgw.io/rack": f"r{(number + 1) // 2}", "llmgw.io/pdu": f"p{(number + 7) // 8}"}
        add_node(db, f"gpu{number}", labels=labels, gpus=cards, base_power=800)


def add_serving(db, state, name="chat", **spec):
    add_model(db, name, **{"profiles": [{"gpus": 1}], **spec})
    reconcile(db, state)
    serve_all(db)


def enable_slurm(db, *ids):
    slurm.enable(db, "test", EnableRequest(controller=ids[0], nodes=list(ids)))
    for id in ids:
        hardware = Hardware(hostname=id, cpus=2, memory_mib=1000, version="22.05")
        report = SlurmReport(
            applied="x", hardware=hardware, tenancy=ObservedState(jobs=0, state="IDLE+DRAIN")
        )
        slurm.follow_report(db, id, report, first=False)


class Server:
    def __init__(self, state):
        self.state, self.port, self.thread = state, free_port(), None
        self.app = app_for(state)
        self.answering = threading.Event()
        self.answering.set()

    async def _unless_hung(self, scope, receive, send):
        while not self.answering.is_set():
            await asyncio.sleep(0.02)
        await self.app(scope, receive, send)

    def start(self):
        config = uvicorn.Config(
            self._unless_hung, interface="asgi3", lifespan="off", log_config=None, loop="asyncio"
        )
        self.server, sock = uvicorn.Server(config), socket.create_server(("127.0.0.1", self.port))
        self.thread = threading.Thread(target=self.server.run, args=[[sock]])
        self.thread.start()
        until(lambda: self.server.started, "the admin listener")

    def stop(self):
        self.answering.set()
        self.server.should_exit = True
        self.thread.join()

    def admin(self, token_file=None):
        return connect(None, f"127.0.0.1:{self.port}", token_file or self.state.config.admin_token_file)

    def node(self, id):
        return next(each for each in self.admin().get("/nodes") if each["id"] == id)

    @asynccontextmanager
    async def console(self, size=(80, 24), token_file=None, every=NEVER, stale_after=NEVER):
        """By default it looks only when an action or a test makes it, which saves CPU.

        Its data then never counts as old: on a slow machine, redrawing the age would leave no time for the keys.
        """
        app = Console(Link(lambda: self.admin(token_file)), every, stale_after)
        app.animation_level = "none"
        async with app.run_test(size=size, notifications=True) as pilot:
            user = User(app, pilot)
            await user.sees("Nodes", without="Asking")
            yield user


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.press = app, pilot, pilot.press

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips()).replace(
            "\xa0", " "
        )

    async def sees(self, *texts, without=None):
        deadline = time.monotonic() + 90
        while not (
            all(each in (shown := self.screen) for each in texts) and not (without and without in shown)
        ):
            assert time.monotonic() < deadline, f"wanted {texts} without {without!r} on\n{self.screen}"
            await asyncio.sleep(0.05)
        return shown

    async def fills(self, **fields):
        for name, value in fields.items():
            self.app.screen.query_one(f"#{name}").value = value
        await self.pilot.pause()

    async def confirms(self):
        await self.sees("y confirm")
        await self.press("y")
        await self.sees("accepted", "q quit")
        self.app.clear_notifications()
        await self.sees("q quit", without="accepted")

    async def looks_again(self):
        earlier = self.app.fleet
        self.app.action_look()
        while self.app.fleet is earlier:
            await asyncio.sleep(0.02)
        await self.pilot.pause()
