"""`python -m tests.support.no_namespaces CALLS COMMAND...` runs the command with those system calls refused.

With `unshare`, that is what a default Docker container does.
"""

import ctypes
import errno
import os
import sys

from llmgw.host.socket_hook import IF_EQUAL, LOAD_WORD, RETURN, Program

NUMBERS = {"x86_64": {"unshare": 272, "seccomp": 317}, "aarch64": {"unshare": 97, "seccomp": 277}}
_ERRNO, _ALLOW = 0x50000, 0x7FFF0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2


def without(*calls):
    return [sys.executable, __file__, ",".join(calls)]


if __name__ == "__main__":
    rules = [(LOAD_WORD, 0, 0, 0)]
    for call in sys.argv[1].split(","):
        rules += [(IF_EQUAL, 0, 1, NUMBERS[os.uname().machine][call]), (RETURN, 0, 0, _ERRNO | errno.EPERM)]
    program, libc = Program([*rules, (RETURN, 0, 0, _ALLOW)]), ctypes.CDLL(None)
    assert libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER), program.header) == 0
    os.execvp(sys.argv[2], sys.argv[2:])
