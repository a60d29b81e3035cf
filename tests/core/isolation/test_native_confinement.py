"""What native files and threads add to the allowlist, with the language layer off, against canaries.

CI runs these as root, and again as another user.
"""

import errno
import fcntl
import hashlib
import os
import re
import socket
import sqlite3
import textwrap
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from sessions import EVERYTHING, eventually, is_gone, kit, records

from coderuntime import Capability, Context, Deny, Hook, Limits, Policy, Resource, Runtime
from coderuntime.core.isolation import confinement

SECRET = b"canary-" + os.urandom(8).hex().encode()
# The worker's own plumbing, used as hostile code could use it.
PRELUDE = """
import _thread, ctypes, errno, fcntl, hashlib, mmap, os, select, socket, struct, sys, time
from coderuntime.core.isolation.kernel import syscall_number
from coderuntime.core.wire.frames import FileUse
from coderuntime.worker.scratch import scratch
libc = ctypes.CDLL(None, use_errno=True)
def sys_call(name, *args):
    passed = [ctypes.c_long(each) if type(each) is int else each for each in args]
    if (result := libc.syscall(syscall_number(name), *passed)) < 0:
        raise OSError(ctypes.get_errno(), name)
    return result
def errno_of(function, *args):
    try:
        function(*args)
    except OSError as error:
        return error.errno
def call(action, files, *args, **kwargs):
    return caps.__calls__.ask(action, 1, caps.__calls__.encode(args, kwargs), files)
def borrow(name="granted"):
    return call("box.get", FileUse(), name)["sha256"]
def spin():
    while True:
        pass
"""


def box(folder, written):
    """Lends the files of a folder, and takes streams."""
    cap = Capability("box", "For tests.")

    @cap.action(effect="read", resource=lambda name: Resource(name))
    def get(ctx: Context, name: str) -> dict:
        with open(folder / name, "rb") as file:
            return ctx.lend(file, hashlib.file_digest(file, "sha256").hexdigest())

    @cap.action(streams="content")
    def put(ctx: Context, content: bytes) -> None:
        written.append(content if isinstance(content, bytes) else b"".join(ctx.sent_blocks()))

    @cap.action(effect="read")
    def swap(how: str) -> None:
        if how == "in place":
            (folder / "granted").write_bytes(SECRET)
        else:
            (folder / "granted").unlink()
            {"link": os.symlink, "hard link": os.link, "rename": os.rename}[how](
                folder / "canary", folder / "granted"
            )

    return cap


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    policy = Policy(allow=["*"], deny=["box.get:canary"])
    with Runtime([kit()], policy=policy, audit=tmp_path_factory.mktemp("logs"), _language=False) as made:
        if (native := made._shared.pool.facts["native"]) is not True:
            pytest.skip(f"there are no native files here: {native}")
        yield made


class Hostile:
    def __init__(self, runtime, folder, **options):
        self.written = []
        self.session = runtime.session(capabilities=[box(folder, self.written)], **options)
        assert self.run(PRELUDE).ok
        self.pid = self.session._state.sandbox.worker.pid

    def run(self, code):
        return self.session.run(textwrap.dedent(code))

    def __call__(self, code):
        """The value of the last line."""
        *body, last = textwrap.dedent(code).strip().split("\n")
        result = self.run("\n".join([*body, f"print(repr({last}))"]))
        assert result.ok, result.observation
        return eval(result.stdout)


@pytest.fixture
def start(runtime, tmp_path):
    (tmp_path / "granted").write_bytes(b"public")
    (tmp_path / "canary").write_bytes(SECRET)
    made = []

    def make(**limits):
        made.append(Hostile(runtime, tmp_path, limits=Limits(**limits)))
        return made[-1]

    yield make
    for each in made:
        each.session.close()


def test_every_added_syscall_is_named_in_these_tests():
    source = Path(__file__).read_text()
    added = [*confinement._NATIVE, *confinement._PRETENDED]
    assert [name for name in added if not re.search(f'sys_call[(,] ?"{name}"', source)] == []


# Threads.


@pytest.mark.parametrize(
    "flags",
    [17, 0x100 | 17, 0x4100 | 17, 0x900, 0x10900, *(0x10F00 | extra for extra in (0x1000, 0x2000, 0x4000))]
    + [0x10F00 | namespace for namespace in (0x20000, 0x4000000, 0x10000000, 0x40000000, 1 << 40)],
    ids=hex,
)
def test_clone_makes_nothing_but_a_plain_thread(start, flags):
    hostile = start()
    assert hostile(f"errno_of(sys_call, 'clone', {flags}, 0, 0, 0, 0)") == errno.EPERM
    assert (psutil.Process(hostile.pid).children(), psutil.Process(hostile.pid).num_threads()) == ([], 1)


def test_clone3_is_absent(start):
    assert start()("errno_of(sys_call, 'clone3', struct.pack('11Q', *[0] * 11), 88)") == errno.ENOSYS


def test_a_thread_is_confined_as_its_worker_is(start, tmp_path):
    code = f"""
        found = []
        def attempt():
            sys_call("set_robust_list", ctypes.create_string_buffer(24), 24)
            found.append([errno_of(sys_call, "rseq", 0, 0, 0, 0), errno_of(socket.socket), errno_of(os.fork),
                          errno_of(os.open, {str(tmp_path / "canary")!r}, os.O_RDONLY)])
        _thread.start_new_thread(attempt, ())
        while not found: time.sleep(0.001)
        found[0]
    """
    assert start()(code) == [errno.EINVAL, errno.EPERM, errno.EPERM, errno.EACCES]


@pytest.mark.parametrize("most", [0, 3])
def test_threads_stop_at_the_limit(start, most):
    hostile = start(threads=most)
    starting = "_thread.start_new_thread(time.sleep, (60,))"
    assert hostile.run(f"for _ in range({most}): {starting}").ok
    result = hostile.run(f"try: {starting}\nexcept RuntimeError: pass")
    assert (result.error.kind, "threads" in result.error.message) == ("budget", True)
    assert psutil.Process(hostile.pid).num_threads() == most + 1


def test_threads_that_slip_past_the_limit_together_end_the_run(start):
    hostile = start(threads=2)
    hostile.session._state.sandbox.worker.most_threads = 3  # As if two had asked for the last place at once.
    result = hostile.run("for _ in range(3): _thread.start_new_thread(time.sleep, (60,))")
    assert (result.error.kind, result.state_lost) == ("budget", True)
    assert eventually(lambda: is_gone(hostile.pid))


def test_a_threads_time_counts_and_it_does_not_outlive_the_limit(start):
    hostile = start(cpu_seconds=0.5)
    code = "import signal\nsignal.signal(signal.SIGUSR1, signal.SIG_IGN)\n_thread.start_new_thread(spin, ())"
    result = hostile.run(f"{code}\ntime.sleep(60)")
    assert (result.error.kind, "CPU time" in result.error.message) == ("timeout", True)
    assert eventually(lambda: is_gone(hostile.pid))


@pytest.mark.parametrize("ending", ["", "time.sleep(60)"], ids=["ok", "stopped"])
def test_no_thread_computes_between_runs(start, ending):
    hostile = start(wall_seconds=1.5)
    code = """
        ticks = [0]
        def tick():
            while True:
                ticks[0] += 1
                time.sleep(0.001)
        _thread.start_new_thread(tick, ())
    """
    assert hostile.run(textwrap.dedent(code) + ending).ok == (not ending)
    tasks = list(Path(f"/proc/{hostile.pid}/task").iterdir())
    assert len(tasks) == 2
    assert eventually(lambda: all("(stopped)" in (task / "status").read_text() for task in tasks))
    assert hostile("before = ticks[0]\nwhile ticks[0] == before: time.sleep(0.01)\nTrue")


def test_threads_are_limited_while_a_call_that_nobody_waits_for_goes_on(start):
    hostile = start(cpu_seconds=0.3)
    code = """
        _thread.start_new_thread(spin, ())
        caps.__calls__.send("kit.nap", 1, False, caps.__calls__.encode([20], {}), 1)
    """
    result = hostile.run(code)
    assert (result.error.kind, "CPU time" in result.error.message) == ("timeout", True)


def test_no_thread_starts_between_runs(start):
    hostile = start()
    code = """
        import signal
        outcomes = []
        def late(*_):
            try:
                outcomes.append(_thread.start_new_thread(time.sleep, (60,)))
            except RuntimeError:
                outcomes.append("refused")
            os.dup(0)
        signal.signal(signal.SIGUSR2, late)
        signal.SIGUSR2.value
    """
    number, process = hostile(code), psutil.Process(hostile.pid)
    held = process.num_fds()
    process.send_signal(number)
    assert eventually(lambda: process.num_fds() > held)
    assert hostile("outcomes") == ["refused"]


def test_a_stopped_worker_with_threads_ends_with_its_session(start):
    hostile = start()
    hostile.run("_thread.start_new_thread(time.sleep, (60,))")
    hostile.session.close()
    assert eventually(lambda: is_gone(hostile.pid))


def test_epoll_works_on_the_workers_own_descriptors_and_its_watches_are_bounded(start):
    code = """
        poll, events = sys_call("epoll_create1", 0), ctypes.create_string_buffer(12)
        made = [sys_call("eventfd2", 1, 0) for _ in range(300)]
        add, event = 1 | 1 << 32, struct.pack("=IQ", 1, 0)  # The kernel ignores the high bits.
        added = [errno_of(sys_call, "epoll_ctl", poll, add, each, event) for each in made]
        ready = sys_call("epoll_wait", poll, events, 1, 0) + sys_call("epoll_pwait", poll, events, 1, 0, 0, 8)
        (added.count(None), ready)
    """
    assert start()(code) == (256, 2)


# Descriptors.


@pytest.mark.parametrize(
    "attempt",
    [
        "os.write(fd, b'x')",
        'sys_call("pwrite64", fd, b"x", 1, 0)',
        'sys_call("ftruncate", fd, 0)',
        'os.write(sys_call("dup", fd), b"x")',
        "os.write(fcntl.fcntl(fd, fcntl.F_DUPFD, 10), b'x')",
        "os.write(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10), b'x')",
        "mmap.mmap(fd, 0, access=mmap.ACCESS_WRITE)",
        "os.open(f'/proc/self/fd/{fd}', os.O_WRONLY)",
        "os.open(f'/proc/self/fd/{fd}', os.O_RDONLY | os.O_TRUNC)",
        "os.open(f'/proc/self/fd/{fd}', os.O_RDONLY)",
        "os.readlink(f'/proc/self/fd/{fd}')",
        "os.open('../canary', os.O_RDONLY, dir_fd=fd)",
        "os.fchmod(fd, 0o777)",
        "os.fchown(fd, -1, -1)",
        "os.utime(fd)",
        "os.setxattr(fd, 'user.x', b'x')",
        "os.link(f'/proc/self/fd/{fd}', folder + '/new')",
        "sys_call('fallocate', fd, 3, 0, 1)",
        "fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)",
        "fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)",
        "fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack('hhqqi4x', fcntl.F_RDLCK, 0, 0, 0, 0))",
        "fcntl.ioctl(fd, 0x40086602, bytes(8))",  # FS_IOC_SETFLAGS
        "fcntl.ioctl(fd, 0x541B, bytes(4))",  # FIONREAD, harmless: only FIOCLEX is allowed.
    ],
)
def test_a_lent_file_can_only_be_read(start, tmp_path, attempt):
    hostile, before = start(), (tmp_path / "granted").stat()
    opening = f"folder = {str(tmp_path)!r}\nfd = scratch.open(borrow(), 'r+')\nfcntl.ioctl(fd, 0x5451)"
    assert hostile(f"{opening}\nos.pread(fd, 99, 0)") == b"public"
    assert hostile(f"errno_of(lambda: {attempt})") is not None
    after = (tmp_path / "granted").stat()
    assert (after.st_ctime_ns, after.st_nlink) == (before.st_ctime_ns, 1)
    assert (tmp_path / "granted").read_bytes() == b"public"


def test_locks_and_syncs_are_pretended_so_the_hosts_writer_is_not_blocked(start, tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db", timeout=0)) as host:
        host.execute("create table t (a)")
        code = """
            fd = scratch.open(borrow("shop.db"), "r")
            fcntl.lockf(fd, fcntl.LOCK_SH), fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            sys_call("flock", fd, fcntl.LOCK_EX)
            [sys_call("fsync", 999), sys_call("fdatasync", 999), sys_call("msync", 1, 1, 0)]
        """
        assert start()(code) == [0, 0, 0]
        with host:
            host.execute("insert into t values (1)")
    with open(tmp_path / "shop.db") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_descriptors_come_only_from_the_host_and_none_can_be_sent(start):
    code = """
        channel = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, os.dup(3))
        [errno_of(sys_call, "recvmsg", 3, bytes(56), 0x40), errno_of(socket.send_fds, channel, [b"x"], [0])]
    """
    assert start()(code) == [errno.EAGAIN, errno.EPERM]


def test_only_what_the_gate_lent_to_this_run_can_be_opened(start):
    hostile, other = start(), start()
    canary = hashlib.sha256(SECRET).hexdigest()
    refused = f"""
        try: borrow("canary")
        except PermissionError: outcome = errno_of(scratch.open, {canary!r}, "r")
        outcome
    """
    assert hostile(refused) == errno.ENOENT
    digest = hostile("digest = borrow()\nassert errno_of(scratch.open, digest, 'r') is None\ndigest")
    assert hostile("errno_of(scratch.open, digest, 'r')") == errno.ENOENT
    seen = []
    asking = f"errno_of(scratch.open, {digest!r}, 'r')"
    hostile.session.run("borrow()\ncaps.box.get('granted')", on_event=lambda _: seen.append(other(asking)))
    assert (len(seen), set(seen)) == (4, {errno.ENOENT})


@pytest.mark.parametrize("how", ["link", "hard link", "rename", "in place"])
def test_a_path_changed_after_the_check_gains_nothing(start, how):
    assert start()(f"digest = borrow()\ncaps.box.swap({how!r})\nerrno_of(scratch.open, digest, 'r')") == (
        errno.ESTALE
    )


def test_nothing_is_lent_where_a_hook_looks_at_results(make_runtime, tmp_path, start):
    hooks = [Hook(after=lambda call, result: result)]
    hostile = Hostile(make_runtime(policy=EVERYTHING, hooks=hooks, _language=False), tmp_path)
    assert hostile.run("borrow()").error.kind == "capability"


@pytest.mark.parametrize(
    ("check", "allowed"),
    [
        (lambda call: b"secret" in call.args["content"], False),
        (lambda call: "secret" in str(call.args.get("content", "")), False),
        (lambda call: "secret" in repr(call.args), False),
        (lambda call: call.name == "box.drop", True),
    ],
)
def test_a_hook_that_reads_a_stream_denies_it(make_runtime, tmp_path, start, check, allowed):
    hook = Hook(before=lambda call: Deny("no secrets") if check(call) else None)
    runtime = make_runtime(policy=EVERYTHING, hooks=[hook], _language=False)
    hostile = Hostile(runtime, tmp_path, limits=Limits(value_bytes=1 << 20))
    result = hostile.run(STREAM + "    call('box.put', FileUse(scratch=1), content=sent)")
    assert (bool(hostile.written), "too large to show" in result.observation) == (allowed, not allowed)


def test_sessions_do_not_share_scratch_files(start):
    one, other = start(), start()
    assert one("os.write(scratch.open(7, 'r+'), b'mine')") == 4
    assert other("os.read(scratch.open(7, 'r'), 9)") == b""
    assert one("os.fstat(scratch.open(7, 'r')).st_nlink") == 0


@pytest.mark.parametrize(
    "filling",
    [
        "for key in range(3): os.write(scratch.open(key, 'r+'), bytes(1 << 20))",
        "for key in range(3): os.ftruncate(scratch.open(key, 'r+'), 1 << 20)",
        "for key in range(3): os.ftruncate(scratch.open(key, 'r+'), 1 << 20); drop(key)",
        "held = [mapped(key) for key in range(3)]",
    ],
    ids=["written", "with holes", "dropped but open", "dropped but mapped"],
)
def test_scratch_files_count_against_the_disk_for_as_long_as_they_can_be_used(start, filling):
    hostile = start(disk_mb=2)
    helpers = """
        def drop(key):
            scratch.dropped.append(key)
            scratch.report_dropped()
        def mapped(key):
            os.ftruncate(fd := scratch.open(key, "r+"), 1 << 20)
            libc.mmap(None, 1 << 20, 3, 1, fd, 0)
            os.close(fd), drop(key)
        for key in range(10, 15):
            os.ftruncate(fd := scratch.open(key, "r+"), 1 << 20)
            os.close(fd), drop(key)
        errno_of(os.ftruncate, scratch.open(20, "r+"), 3 << 20)
    """
    assert hostile(helpers) == errno.EFBIG
    result = hostile.run(filling)
    assert (result.error.kind, "disk_mb" in result.error.message) == ("budget", True)
    assert eventually(lambda: is_gone(hostile.pid))
    assert not hostile.session._state.sandbox.descriptors.scratch


def test_a_worker_cannot_use_up_the_hosts_descriptors(start):
    code = "[errno_of(lambda: os.close(scratch.open(key, 'r'))) for key in range(1025)][-1]"
    assert start()(code) == errno.ENFILE


def test_scratch_files_leave_the_host_a_quarter_of_its_descriptors(start, monkeypatch):
    hostile, real = start(), os.sysconf
    with open(os.devnull) as next_free:
        most = max(next_free.fileno(), 4)
    monkeypatch.setattr(os, "sysconf", lambda name: most if name == "SC_OPEN_MAX" else real(name))
    assert hostile("errno_of(scratch.open, 1, 'r')") == errno.ENFILE


def test_a_worker_that_never_takes_its_descriptors_gets_one_at_most(start, monkeypatch):
    hostile, sent, send = start(wall_seconds=1), [], socket.socket.sendmsg
    monkeypatch.setattr(socket.socket, "sendmsg", lambda *args: sent.append(1) or send(*args))
    result = hostile.run("for key in range(9): scratch.channel.send(10, b'[%d,\"r\"]' % key)\nlibc.sleep(60)")
    assert result.error.kind == "timeout"
    assert sent == [1]


STREAM = """
    data = b"x" * (1 << 20)
    os.write(fd := scratch.open(1, "r+"), data)
    sent = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
"""


def test_a_stream_is_logged_by_its_size_and_digest_before_it_is_written(start):
    hostile = start()
    assert hostile(STREAM + "    call('box.put', FileUse(scratch=1), content=sent)") is None
    (logged,) = records(hostile.session.log, "call.start")
    (written,) = hostile.written
    assert logged["args"]["content"] == {"size": len(written), "sha256": hashlib.sha256(written).hexdigest()}


@pytest.mark.parametrize(
    "cheat",
    [
        "os.pwrite(fd, b'y', 5); call('box.put', FileUse(scratch=1), content=sent)",
        "os.ftruncate(fd, 9); call('box.put', FileUse(scratch=1), content=sent)",
        "call('box.put', FileUse(scratch=1, start=1), content=sent)",
        "call('box.put', FileUse(scratch=2), content=sent)",
        "call('box.put', FileUse(scratch=1), content={**sent, 'size': 1})",
        "call('box.put', FileUse(), content=sent)",
        "call('kit.act', FileUse(scratch=1), what=sent)",
    ],
)
def test_nothing_is_written_but_what_the_record_names(start, cheat):
    hostile = start()
    assert hostile.run(STREAM).ok
    assert hostile.run(cheat).error.kind in ("capability", "invalid_call")
    assert hostile.written == []


def test_without_native_files_none_of_this_is_allowed(make_runtime):
    runtime = make_runtime(_layers=("rlimits", "seccomp"), _language=False)
    with runtime.session() as session:
        assert "landlock" in records(session.log)[0]["confinement"]["native"]
        code = "import _thread, os\ntry: _thread.start_new_thread(int, ())\nexcept RuntimeError: os.dup(0)"
        assert session.run(code).error.type == "PermissionError"
        asking = "from coderuntime.worker.scratch import scratch\nscratch.open(1, 'r')"
        assert session.run(asking).error.kind == "crashed"
