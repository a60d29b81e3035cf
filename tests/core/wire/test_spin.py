"""Waiting for an answer, with and without a core to spare."""

import itertools
import os
import socket

import pytest

from coderuntime.core.wire.spin import waiter


@pytest.mark.parametrize("cores", [{0}, {0, 1}], ids=["one core", "two cores"])
def test_it_says_when_there_is_something_to_read_and_spins_only_with_a_core_to_spare(monkeypatch, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cores, raising=False)
    clock = itertools.count(0, 50_000)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        wait = waiter(ours.fileno(), clock.__next__)
        assert not any(wait(1) for _ in range(8))
        theirs.send(b"x")
        assert all(wait(None) for _ in range(20))
    assert (next(clock) > 0) == (len(cores) > 1)
