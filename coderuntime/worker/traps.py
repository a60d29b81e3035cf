"""Catch this process's own file calls, so that native code gets the session's files.

A seccomp filter turns each such call into the signal SIGSYS, whose handler answers it. This is a convenience
and not a guard. Code that gets round it makes the real call, and the confinement refuses that.
"""

import _thread
import ctypes
import errno
import os
import signal
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from coderuntime.core.isolation import kernel
from coderuntime.worker.channel import Channel, Stopped

_REAL = 0x5EA1ED5EA1ED  # As a sixth argument, which none of these calls has, it lets a call through.
_REGISTERS_AT, _ARGUMENTS, _RESULT = 40, (8, 9, 12, 2, 0), 13  # In x86-64's ucontext_t.
_WITH_CONTEXT, _MAY_NEST = 4, 0x40000000
_Registers = ctypes.c_long * 23
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_numbers: dict[str, int] = {}
_kept: list[Any] = []


class _Later:
    """Subscript it to raise a signal once this frame has returned. After a call, Python would act at once."""

    __class_getitem__: Any = staticmethod(_thread.interrupt_main)


def require_supported() -> None:
    if (machine := os.uname().machine) != "x86_64":
        raise OSError(f"only x86-64 is supported for that, and this machine is {machine}")


def real(name: str, *args: Any) -> int:
    """Make the call itself. Gives its result, or the errno with a minus sign."""
    passed = [ctypes.c_long(each) if type(each) is int else each for each in (*args, 0, 0, 0, 0)[:5]]
    result: int = _kept[0](_numbers[name], *passed, ctypes.c_long(_REAL))
    return -ctypes.get_errno() if result < 0 else result


def install(
    calls: Mapping[str, Sequence[Sequence[tuple[Any, ...]]]],
    answer: Callable[[str, list[int]], int | None],
    channel: Channel,
) -> None:
    """From now on, here and in every fork, `answer` gets those calls under those conditions."""
    _numbers.update({name: kernel.syscall_number(name) for name in calls})
    names = {number: name for name, number in _numbers.items()}

    def caught(number: int, info: int, context: int) -> None:
        registers = _Registers.from_address(context + _REGISTERS_AT)
        name, registers[_RESULT] = names[registers[_RESULT]], -errno.EIO
        try:
            args = [registers[at] for at in _ARGUMENTS]
            result = answer(name, args)
            registers[_RESULT] = real(name, *args) if result is None else result
        except Stopped:
            channel.owes_stop = True
        if channel.owes_stop:
            _Later[signal.SIGUSR1]  # type: ignore[misc]

    channel.cannot_unwind = caught.__code__
    syscall = ctypes.PyDLL(None, use_errno=True).syscall
    syscall.restype = ctypes.c_long
    _kept.extend((syscall, handler := _Handler(caught)))
    action = struct.pack("P128xiP", ctypes.cast(handler, ctypes.c_void_p).value, _WITH_CONTEXT | _MAY_NEST, 0)
    kernel.call("sigaction", int(signal.SIGSYS), action, None)
    rules = [
        (kernel.TRAP, name, (5, "NE", _REAL), *tests) for name, cases in calls.items() for tests in cases
    ]
    kernel.SyscallFilter(kernel.syscall_filter(0, rules)).load()
