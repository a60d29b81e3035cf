"""Let go of the parent's descriptors and threads when the application forks.

A child that kept them would hold log locks and keep the fork server alive after the parent's death.
"""

import os
from typing import Protocol
from weakref import WeakSet


class Holder(Protocol):
    def forked(self) -> None:
        """Called in the child. Drop what belongs to the parent, without disturbing the parent."""


_holders: WeakSet[Holder] = WeakSet()
watch = _holders.add


def _in_child() -> None:
    for holder in list(_holders):
        holder.forked()


if hasattr(os, "register_at_fork"):  # Not on Windows.
    os.register_at_fork(after_in_child=_in_child)
