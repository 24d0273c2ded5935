"""`systemctl stop` waits for the lifelines, so each must last as long as its gateway's process."""

import os
import select
import socket
import subprocess
import sys

GATEWAY_THAT_IS_SLOW_TO_EXIT = """
import sys
from llmgw.gateway import service

service.fork_gateway().close()
print("exiting", flush=True)
sys.stdin.read()
"""


def test_a_lifeline_closes_only_when_its_process_ends():
    name = f"llmgw-test-notify-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        with subprocess.Popen(
            [sys.executable, "-c", GATEWAY_THAT_IS_SLOW_TO_EXIT],
            env=os.environ | {"NOTIFY_SOCKET": f"@{name}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as main:
            assert main.stdout.readline() == b"exiting\n"
            (descriptor,) = socket.recv_fds(systemd, 100, 1)[1]
            with socket.socket(fileno=descriptor) as lifeline:
                assert not select.select([lifeline], [], [], 0)[0]
                main.stdin.close()
                assert lifeline.recv(1) == b""
    assert main.returncode == 0
