"""`python -m tests.support.no_namespaces CALLS COMMAND...` runs the command with those system calls refused.

`filter` stands for attaching a filter to a socket. A default Docker container on a recent kernel refuses that and
`unshare`.
"""

import ctypes
import errno
import os
import socket
import sys

from llmgw.host.socket_hook import IF_EQUAL, LOAD_WORD, RETURN, Program

NUMBERS = {
    "x86_64": {"unshare": 272, "seccomp": 317, "filter": 54},
    "aarch64": {"unshare": 97, "seccomp": 277, "filter": 208},
}
_SO_ATTACH_FILTER = 26
_ERRNO, _ALLOW = 0x50000, 0x7FFF0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2


def without(*calls):
    return [sys.executable, __file__, ",".join(calls)]


if __name__ == "__main__":
    rules = []
    for call in sys.argv[1].split(","):
        # By offset in the kernel's `seccomp_data`: the call's number, and its second and third arguments.
        wanted = {0: NUMBERS[os.uname().machine][call]}
        if call == "filter":
            wanted |= {24: socket.SOL_SOCKET, 32: _SO_ATTACH_FILTER}
        rule = [(RETURN, 0, 0, _ERRNO | errno.EPERM)]
        for offset, value in wanted.items():
            rule = [(LOAD_WORD, 0, 0, offset), (IF_EQUAL, 0, len(rule), value), *rule]
        rules += rule
    program, libc = Program([*rules, (RETURN, 0, 0, _ALLOW)]), ctypes.CDLL(None)
    assert libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER), program.header) == 0
    os.execvp(sys.argv[2], sys.argv[2:])
