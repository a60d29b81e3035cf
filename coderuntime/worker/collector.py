"""Hold off the garbage collector while files are being dealt with.

A native finalizer, such as a database's, uses files. It would begin an exchange with the host inside another,
or want a lock that the library which called us holds.
"""

import ctypes
import gc
from contextlib import AbstractContextManager

state = (ctypes.c_int32 * 2)()
"""How many hold it off, and whether it was on before. The machine code in `traps.py` keeps this too."""


class HeldOff:
    """Holds `lock` meanwhile."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        self._lock.__enter__()
        state[0] += 1
        if gc.isenabled():
            state[1] = 1
            gc.disable()

    def __exit__(self, *_: object) -> None:
        self._lock.__exit__(None, None, None)
        state[0] -= 1
        if state[1] and not state[0]:
            state[1] = 0
            gc.enable()
