"""The CLI as a process, against a loopback stand-in for the admin API that can be made to misbehave."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import uvicorn
from pydantic_core import to_json

from llmgw.proto.actions.action import Answer
from tests.support.admin import Listener

TOKEN = "the-admin-token-of-the-stand-in"


class StandIn(HTTPServer):
    """`answers` maps `METHOD /path` to answers given in turn, the last for ever. None hangs up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.token = TOKEN
        self.answers = {}
        self.bodies = []

    def on(self, request, *answers):
        self.answers[request] = list(answers)

    def on_action(self, request, result, summary="done", **more):
        path = request if "/dry-run/" in request else f"{request}?explain=true"
        self.on(path, Answer(result=result, summary=summary, **more))


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        if body := self.rfile.read(int(self.headers.get("Content-Length", 0))):
            self.server.bodies.append(json.loads(body))
        queue = self.server.answers.get(f"{self.command} {self.path.removeprefix('/api/v1')}", [(404, "no")])
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            queue = [(401, {"error": "wrong token"})]
        answer = queue.pop(0) if queue[1:] else queue[0]
        if answer is not None:
            status, content = answer if isinstance(answer, tuple) else (200, answer)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(to_json(content))

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def config(api, tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "admin.token").write_text(TOKEN + "\n")
    path = tmp_path / "server.yaml"
    path.write_text(f"state_dir: state\nadmin_listen: {api.address}\n")
    return path


@pytest.fixture
def listener(state):
    return Listener(state).with_accounts()


@pytest.fixture
def served(listener):
    """The variables that point the CLI at a real admin listener."""
    server = uvicorn.Server(uvicorn.Config(listener.app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        yield {
            "LLMGW_ADMIN": f"127.0.0.1:{bound.getsockname()[1]}",
            "LLMGW_ADMIN_TOKEN": listener.tokens["admin"],
        }
        server.should_exit = True
        thread.join()


@pytest.fixture
def start(config):
    started = []

    def start(*args, env=None, **streams):
        clean = {name: value for name, value in os.environ.items() if not name.startswith("LLMGW_")}
        process = subprocess.Popen(
            [sys.executable, "-m", "llmgw", *map(str, args)],
            env=clean | {"LLMGW_CONFIG": str(config)} | (env or {}),
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def llmgw(start):
    def run(*args, stdin="", **options):
        process = start(*args, **options)
        out, err = process.communicate(stdin)
        assert "Traceback" not in err
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    return run
