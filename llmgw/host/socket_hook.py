"""Makes the TCP sockets of other processes for them, through seccomp. It needs no privilege, and Linux 5.9."""

import ctypes
import errno
import os
import select
import signal
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from llmgw.util.linux import checked, libc, prctl

Instruction = tuple[int, int, int, int]
"""Of classic BPF: the operation, how many to skip if true and if false, and the operand."""
LOAD_WORD, LOAD_BYTE, LOAD_MEMORY, STORE = 0x20, 0x30, 0x60, 0x02
AND, SHIFT_RIGHT, JUMP, IF_EQUAL, RETURN = 0x54, 0x74, 0x05, 0x15, 0x06


class _Abi(NamedTuple):
    """The numbers that a seccomp filter needs on one architecture."""

    audit_arch: int
    seccomp: int
    socket: int


_ABIS = {"x86_64": _Abi(0xC000003E, 317, 41), "aarch64": _Abi(0xC00000B7, 277, 198)}
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 1, 4, 8, 32
_RECEIVE, _ANSWER, _ADD_FD = 0xC0502100, 0xC0182101, 0x40182103
_ADD_AND_ANSWER = 2
_PR_SET_NO_NEW_PRIVS = 38


class Program:
    """Holds a BPF program in the form that the kernel takes.

    `header` is its `sock_fprog`. It points into this object, so it is good for as long as that lives.
    """

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._code = ctypes.create_string_buffer(
            b"".join(struct.pack("HBBI", *each) for each in instructions)
        )
        self.header = struct.pack("HP", len(instructions), ctypes.addressof(self._code))


def _install() -> int:
    """For this thread and all that it starts. Returns the descriptor on which their calls arrive."""
    if (abi := _ABIS.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, f"no support for {os.uname().machine}")
    program = Program(
        [
            (LOAD_WORD, 0, 0, 4),
            (IF_EQUAL, 0, 9, abi.audit_arch),
            (LOAD_WORD, 0, 0, 0),
            (IF_EQUAL, 0, 7, abi.socket),
            (LOAD_WORD, 0, 0, 16),
            (IF_EQUAL, 1, 0, socket.AF_INET),
            (IF_EQUAL, 0, 4, socket.AF_INET6),
            (LOAD_WORD, 0, 0, 24),
            (AND, 0, 0, 0xF),
            (IF_EQUAL, 0, 1, socket.SOCK_STREAM),
            (RETURN, 0, 0, _NOTIFY),
            (RETURN, 0, 0, _ALLOW),
        ]
    )
    checked(prctl(_PR_SET_NO_NEW_PRIVS, 1))

    def attempt(flags: int) -> int:
        return int(libc.syscall(*map(ctypes.c_long, (abi.seccomp, _SET_FILTER, flags)), program.header))

    # Without _SPEC_ALLOW, older kernels would slow the process down. _WAIT_KILLABLE came with 5.19.
    listener = attempt(_NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE)
    return listener if listener >= 0 else checked(attempt(_NEW_LISTENER | _SPEC_ALLOW))


def _ioctl(listener: int, request: int, argument: object) -> int:
    return checked(libc.ioctl(listener, ctypes.c_ulong(request), argument))


def _answer(listener: int, call: int, result: int = 0, error: int = 0) -> None:
    _ioctl(listener, _ANSWER, struct.pack("QqiI", call, result, -error, 0))


def _hand_over(listener: int, call: int, made: socket.socket, kind: int) -> None:
    made.setblocking(not kind & socket.SOCK_NONBLOCK)

    def add(flags: int) -> int:
        wanted = struct.pack("QIIII", call, flags, made.fileno(), 0, kind & socket.SOCK_CLOEXEC)
        return _ioctl(listener, _ADD_FD, wanted)

    try:
        add(_ADD_AND_ANSWER)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        _answer(listener, call, add(0))  # Before 5.14 it takes two steps.


def _serve(listener: int, make: Callable[[int], socket.socket]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    calls = select.poll()
    calls.register(listener, select.POLLIN)
    # Once all that were hooked have ended, a receive would fail at once, for ever.
    while not any(events & select.POLLHUP for _, events in calls.poll()):
        notice, call = ctypes.create_string_buffer(80), 0
        try:
            _ioctl(listener, _RECEIVE, notice)
            call, family, kind = struct.unpack_from("Q24xI4xI", notice)
            with make(family) as made:
                _hand_over(listener, call, made, kind)
        except OSError as error:
            # This fails too if the caller has been killed meanwhile.
            with suppress(OSError):
                _answer(listener, call, error=error.errno or errno.EIO)
    os.close(listener)


def hooked_thread(make: Callable[[int], socket.socket]) -> ThreadPoolExecutor:
    """Whatever is started from it gets its TCP sockets from `make`, which is given the address family.

    Once this process has ended they can make no more. Raises `OSError` where the kernel cannot do this.
    """
    thread = ThreadPoolExecutor(1, "hooked")
    try:
        listener = thread.submit(_install).result()
        threading.Thread(target=_serve, args=(listener, make), name="sockets", daemon=True).start()
        thread.submit(lambda: socket.socket().close()).result()
    except OSError:
        thread.shutdown()
        raise
    return thread
