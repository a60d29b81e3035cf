"""The worker that a session has now, if any, and what that worker has been told."""

from collections.abc import Callable

from coderuntime.core.errors import ConfigError
from coderuntime.core.isolation.descriptors import Descriptors
from coderuntime.core.isolation.pool import Pool
from coderuntime.core.isolation.process import WorkerProcess
from coderuntime.core.limits import Limits
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import dump_json


def layers_for(isolation: str) -> tuple[str, ...] | None:
    if isolation not in ("kernel", "process"):
        raise ConfigError(f'isolation must be "kernel" or "process", not {isolation!r}.')
    return None if isolation == "kernel" else ("rlimits",)


class Sandbox:
    def __init__(self, pool: Pool, limits: Limits, timezone: str | None = None) -> None:
        self.limits, self._timezone = limits, timezone
        self.worker: WorkerProcess | None = None
        self.seed: bytes | None = None
        """Set while the worker has run nothing."""
        self.ceiling: int | None = None
        """The resident size to stop at, where no rlimit does that."""
        self.descriptors = Descriptors()
        self.native = pool.facts["native"] is True
        self._pool = pool
        self._menu: bytes | None = None
        self.menu_with: Callable[[str], bytes] = lambda _: b"{}"
        """Answers a worker that was sent only the outline of its menu."""

    def start(self, seed: bytes, give_up: Callable[[], bool]) -> None:
        """Take a fresh worker, in place of any that it has."""
        self.stop()
        self.worker = worker = self._pool.take(give_up, self.limits)
        worker.reader.max_bytes = self.limits.value_bytes + frames.HEAD_BYTES
        self.seed, self._menu = seed, None
        if "rlimits" not in self._pool.facts["layers"]:
            self.ceiling = worker.resident_bytes() + (self.limits.memory_mb << 20)

    def stop(self) -> None:
        worker, self.worker = self.worker, None
        if worker is not None:
            self._pool.discard(worker)
            self.descriptors.close()

    def frame(self, head: frames.RunHead, code: bytes, inputs: bytes, menu: bytes) -> bytes:
        """The payload for a run, with whatever this worker has not been told yet."""
        if self.seed is not None:
            most = self.limits
            sizes = (most.output_chars, most.observation_chars, most.value_bytes, most.depth)
            room = (most.memory_mb, most.threads, most.disk_mb)
            head.setup = frames.Setup(self.seed, most.concurrency, *sizes, *room, self._timezone)
            self.seed = None
        news, self._menu = b"" if menu == self._menu else menu, menu
        return b"\n".join((dump_json(head), code, inputs, news))
