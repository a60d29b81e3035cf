"""Catch this process's own file calls, so that native code gets the session's files.

A seccomp filter turns each such call into the signal SIGSYS, whose handler answers it. This is a convenience
and not a guard. Code that gets round it makes the real call, and the confinement refuses that.
"""

import _thread
import ctypes
import errno
import mmap
import os
import signal
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from coderuntime.core.isolation import kernel
from coderuntime.worker import collector
from coderuntime.worker.channel import Channel, Stopped

_REAL = 0x5EA1ED5EA1ED  # As a sixth argument, which none of these calls has, it lets a call through.
_REGISTERS_AT, _ARGUMENTS, _RESULT = 40, (8, 9, 12, 2, 0), 13  # In x86-64's ucontext_t.
_WITH_CONTEXT, _MAY_NEST = 4, 0x40000000
_Registers = ctypes.c_long * 23
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_numbers: dict[str, int] = {}
_kept: list[Any] = []


class _Later:
    """Subscript it to raise a signal once this frame has returned. After a call, Python would act at once."""

    __class_getitem__: Any = staticmethod(_thread.interrupt_main)


def require_supported() -> None:
    if (machine := os.uname().machine) != "x86_64":
        raise OSError(f"only x86-64 is supported for that, and this machine is {machine}")
    try:
        _executable(b"\xc3").close()
    except OSError as error:
        raise OSError(f"this machine refuses executable memory ({error.strerror})") from None


def real(name: str, *args: Any) -> int:
    """Make the call itself. Gives its result, or the errno with a minus sign."""
    passed = [ctypes.c_long(each) if type(each) is int else each for each in (*args, 0, 0, 0, 0)[:5]]
    result: int = _kept[0](_numbers[name], *passed, ctypes.c_long(_REAL))
    return -ctypes.get_errno() if result < 0 else result


def install(
    calls: Mapping[str, Sequence[Sequence[tuple[Any, ...]]]],
    answer: Callable[[str, list[int], bool], int | None],
    channel: Channel,
) -> None:
    """From now on, here and in every fork, `answer` gets those calls under those conditions.

    It is also told whether the code that made the call is raising an exception.
    """
    _numbers.update({name: kernel.syscall_number(name) for name in calls})
    names = {number: name for name, number in _numbers.items()}

    def caught(context: int, raising: int | None) -> None:
        registers = _Registers.from_address(context + _REGISTERS_AT)
        name, registers[_RESULT] = names[registers[_RESULT]], -errno.EIO
        try:
            args = [registers[at] for at in _ARGUMENTS]
            result = answer(name, args, bool(raising))
            registers[_RESULT] = real(name, *args) if result is None else result
        except Stopped:
            channel.owes_stop = True
        if channel.owes_stop:
            _Later[signal.SIGUSR1]  # type: ignore[misc]

    channel.cannot_unwind.add(caught.__code__)
    syscall = ctypes.PyDLL(None, use_errno=True).syscall
    syscall.restype = ctypes.c_long
    _kept.extend((syscall, callback := _Callback(caught), handler := _executable(_handler(callback))))
    action = struct.pack("P128xiP", _address(handler), _WITH_CONTEXT | _MAY_NEST, 0)
    kernel.call("sigaction", int(signal.SIGSYS), action, None)
    rules = [
        (kernel.TRAP, name, (5, "NE", _REAL), *tests) for name, cases in calls.items() for tests in cases
    ]
    kernel.SyscallFilter(kernel.syscall_filter(0, rules)).load()


def _handler(callback: Any) -> bytes:
    """Machine code that sets aside the exception being raised, and holds off the collector, for `callback`.

    A destructor may close a file while an exception is on its way. Python code can't run then, and ctypes
    has no way to put the exception back afterwards. And a collection could begin before Python's first line.
    """
    python, state = ctypes.pythonapi, struct.pack("P", ctypes.addressof(collector.state)).hex()

    def call(function: Any) -> str:
        address = struct.pack("P", ctypes.cast(function, ctypes.c_void_p).value)
        return f"48b8{address.hex()} ffd0"  # mov rax, function; call rax

    steps = (
        "53 55 4883ec28",  # push rbx; push rbp; sub rsp, 40
        "4889d3",  # mov rbx, rdx (the context)
        call(python.PyGILState_Ensure),
        "89c5",  # mov ebp, eax
        call(python.PyGC_Disable),
        f"48b9{state} ff01 094104",  # mov rcx, state; inc dword [rcx]; or [rcx+4], eax
        "4889e7 488d742408 488d542410",  # mov rdi, rsp; lea rsi, [rsp+8]; lea rdx, [rsp+16]
        call(python.PyErr_Fetch),
        "4889df 488b3424",  # mov rdi, rbx; mov rsi, [rsp] (the exception's type)
        call(callback),
        "488b3c24 488b742408 488b542410",  # mov rdi, [rsp]; mov rsi, [rsp+8]; mov rdx, [rsp+16]
        call(python.PyErr_Restore),
        f"48b9{state} ff09 7519",  # mov rcx, state; dec dword [rcx]; jnz release
        "83790400 7413 c7410400000000",  # cmp dword [rcx+4], 0; je release; mov dword [rcx+4], 0
        call(python.PyGC_Enable),
        "89ef",  # release: mov edi, ebp
        call(python.PyGILState_Release),
        "4883c428 5d 5b c3",  # add rsp, 40; pop rbp; pop rbx; ret
    )
    return bytes.fromhex(" ".join(steps))


def _executable(code: bytes) -> mmap.mmap:
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    page.write(code)
    kernel.call("mprotect", _address(page), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)
    return page


def _address(page: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(page))
