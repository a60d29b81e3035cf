"""Run git on a repository without its configuration.

Filters, diff drivers, hooks, fsmonitor, pagers, signing programs and lazy fetches are all switched on by
configuration. Rather than switch off those that we know of, git gets a scratch git directory that links to
the real objects and refs, and a configuration made of the few settings that can't name a program.
"""

import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from coderuntime import CapabilityError, Context
from coderuntime.capabilities.fs.paths import SCRATCH_PREFIX
from coderuntime.capabilities.offload import starting
from coderuntime.capabilities.turns import largest_load

_MOST_OUTPUT = 32 << 20
_SHARED = ("objects", "refs", "packed-refs", "shallow", "reftable", "info", "worktrees")
_FORMAT = ("core.repositoryformatversion", "extensions.objectformat", "extensions.refstorage")
_KEPT = (
    "core.autocrlf", "core.eol", "core.excludesfile", "core.filemode", "core.ignorecase",
    "core.precomposeunicode", "core.sharedrepository", "core.symlinks", "user.email", "user.name",
)  # fmt: skip
_FIXED = {
    "core.fsmonitor": "false",
    "core.quotePath": "false",
    "protocol.allow": "never",
    "gc.auto": "0",
}
_TRUE = ("true", "yes", "on", "1")
_FALLBACK_AUTHOR = {"user.name": "coderuntime", "user.email": "coderuntime@localhost"}
_INHERITED = ("PATH", "HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM", "TZ")

Author = tuple[str, str]


class Repository:
    """The repository for the length of one call."""

    def __init__(
        self, program: str, root: Path, git_dir: Path, scratch: Path, author: Author | None, ctx: Context
    ) -> None:
        self.git_dir, self.scratch = git_dir, scratch
        self.real_index = {"GIT_INDEX_FILE": os.fspath(git_dir / "index")}
        self._program, self.root, self._ctx = program, root, ctx
        self._common = git_dir
        with suppress(FileNotFoundError):  # A linked worktree shares the objects and refs of another.
            self._common = (git_dir / os.fsdecode((git_dir / "commondir").read_bytes()).strip()).resolve()
        self._base = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
            "GIT_DIR": os.fspath(git_dir),
            "GIT_WORK_TREE": os.fspath(root),
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_NO_LAZY_FETCH": "1",
            "LC_ALL": "C",
        }
        listing = os.fsdecode(self._run(["config", "--list", "-z"], self._base, b""))
        pairs = (item.partition("\n") for item in listing.split("\0"))
        self.settings = {key: value if given else "true" for key, given, value in pairs}
        self._options = _FIXED | {key: self.settings[key] for key in _KEPT if key in self.settings}
        name, email = author or (self.settings.get(key) or usual for key, usual in _FALLBACK_AUTHOR.items())
        for who in ("AUTHOR", "COMMITTER"):
            self._base |= {f"GIT_{who}_NAME": name, f"GIT_{who}_EMAIL": email}
        self._base |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        self._shared = scratch if self._common == git_dir else scratch / "common"
        self._lay_out()

    def is_set(self, key: str) -> bool:
        return self.settings.get(key, "").lower() in _TRUE

    def run(self, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
        """Run git in the scratch git directory."""
        isolated = {
            "GIT_DIR": os.fspath(self.scratch),
            **(env or {}),
        }
        return self._run(self._configured(arguments), self._base | isolated, stdin)

    def run_on_refs(self, *arguments: str) -> bytes:
        """Run git with the real HEAD. The configuration is still the scratch one, since it can name hooks."""
        return self._run(
            self._configured(arguments), self._base | {"GIT_COMMON_DIR": os.fspath(self._shared)}, b""
        )

    def _configured(self, arguments: tuple[str, ...]) -> list[str]:
        return [
            *(part for key, value in self._options.items() for part in ("-c", f"{key}={value}")),
            *arguments,
        ]

    def _lay_out(self) -> None:
        lines = []
        for key in _FORMAT:
            section, name = key.split(".")
            if self.settings.get(key, "").isalnum():
                lines.append(f"[{section}]\n{name} = {self.settings[key]}\n")
        self._shared.mkdir(exist_ok=True)
        (self._shared / "config").write_text("".join(lines))
        shutil.copyfile(self.git_dir / "HEAD", self.scratch / "HEAD")
        links = {self._shared / name: self._common / name for name in _SHARED}
        links |= {self.scratch / path.name: path for path in self.git_dir.glob("sharedindex.*")}
        if self._shared != self.scratch:  # With reftable, a linked worktree's HEAD is in a table of its own.
            (self.scratch / "commondir").write_text("common\n")
            links[self._shared / "HEAD"] = self._common / "HEAD"
            links[self.scratch / "reftable"] = self.git_dir / "reftable"
        for link, path in links.items():
            if path.exists():
                link.symlink_to(path)
        # A copy, since even reading commands rewrite it; with its times, by which git judges its entries.
        with suppress(FileNotFoundError):
            shutil.copy2(self.git_dir / "index", self.scratch / "index")

    def _run(self, arguments: list[str], env: Mapping[str, str], stdin: bytes) -> bytes:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as complaints:
            given.write(stdin)
            given.seek(0)
            with starting():
                process = subprocess.Popen(
                    [self._program, "--no-pager", *arguments],
                    stdin=given,
                    stdout=subprocess.PIPE,
                    stderr=complaints,
                    cwd=self.root,
                    env=env,
                    start_new_session=True,
                )
            with process:
                try:
                    assert process.stdout is not None
                    output = self._collect(process.stdout.fileno())
                except BaseException:
                    _end(process)
                    raise
            if process.returncode:
                complaints.seek(0)
                raise CapabilityError(f"git failed: {self._cause(complaints.read())}")
        return output

    def _collect(self, descriptor: int) -> bytes:
        output, most = bytearray(), min(_MOST_OUTPUT, largest_load(self._ctx))
        ready = select.poll()
        ready.register(descriptor, select.POLLIN)
        while not self._ctx.cancelled.is_set() and time.monotonic() < self._ctx.deadline:
            if ready.poll(50):
                if not (block := os.read(descriptor, 1 << 16)):
                    return bytes(output)
                output += block
                if len(output) > most:
                    raise CapabilityError(f"git's output is over {most >> 20} MiB. Name fewer paths.")
        raise CapabilityError("git was stopped: the call ran out of time or was cancelled.")

    def _cause(self, complaints: bytes) -> str:
        """Git's last error, without its warnings, which may name denied files, and without host paths."""
        lines = complaints.decode(errors="replace").splitlines()
        cause = next(
            (line for line in reversed(lines) if line.startswith(("fatal:", "error:"))), "no reason given"
        )
        places = ((self.scratch, ".git"), (self.git_dir, ".git"), (self._common, ".git"), (self.root, "."))
        for place, shown in places:
            cause = cause.replace(os.fspath(place), shown)
        return cause[:500]


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)  # Git removes its lock files on this signal.
        try:
            process.wait(0.5)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def opened(
    program: str, root: Path, git_dir: Path, author: Author | None, ctx: Context
) -> Iterator[Repository]:
    try:
        with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX) as scratch:
            yield Repository(program, root, git_dir, Path(scratch), author, ctx)
    except OSError as error:
        if error.errno is None:
            raise
        raise CapabilityError(f"Can't use the repository: {error.strerror}.") from None
