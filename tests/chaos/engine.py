"""A stand-in for llama-server that takes its time and little CPU. It is copied to the test hosts.

Its answer counts on from the last message: "w0 w1 w2 ". So a client can tell a token that was lost or repeated
when a stream moved to another replica.
"""

import argparse
import json
import socketserver
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

LOAD = 1.5
PACE = 0.25
BROKEN = "/etc/engine-is-broken"
"""While this file exists, no new engine starts."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def begin(self, kind, header, value):
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header(header, value)
        self.end_headers()

    def reply(self, content):
        body = json.dumps(content).encode()
        self.begin("application/json", "content-length", len(body))
        self.wfile.write(body)

    def event(self, text):
        line = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(line), line))

    def do_GET(self):
        self.reply({})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not asked.get("stream"):
            self.reply({"choices": [{"text": "w0 "}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}})
            return
        last = asked["messages"][-1]
        first = len(last["content"].split()) if last["role"] == "assistant" else 0
        self.begin("text/event-stream", "transfer-encoding", "chunked")
        self.close_connection = True
        for number in range(first, first + asked["max_tokens"]):
            self.event(json.dumps({"choices": [{"index": 0, "delta": {"content": f"w{number} "}}]}))
            time.sleep(PACE)
        self.event(json.dumps({"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}))
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


if __name__ == "__main__":
    if "--version" in sys.argv:
        print("version: 1")
        sys.exit()
    if Path(BROKEN).exists():
        sys.exit("this engine cannot start")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--host")
    time.sleep(LOAD)
    Server(parser.parse_known_args()[0].host, Handler).serve_forever()
