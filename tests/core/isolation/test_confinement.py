"""The kernel layers, with the language layer off: plain Python against canaries that the test made."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from sessions import records

import coderuntime
from coderuntime import ConfinementError, Limits, Runtime
from coderuntime.core.isolation import confinement, kernel

MODES = {
    "all": None,
    "without landlock": ("rlimits", "seccomp"),
    "seccomp alone": ("seccomp",),
    "landlock alone": ("landlock",),
    "rlimits alone": ("rlimits",),
    "none": (),
}
FILTERED = ["all", "without landlock", "seccomp alone"]
SECRET = "canary-" + os.urandom(8).hex()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Runs code in a mode, and says whether it was refused by the system."""
    runtimes = {}
    os.environ["CODERUNTIME_TEST_CANARY"] = SECRET

    def attempt(mode, code, **limits):
        if mode == "landlock alone" and kernel.landlock_abi() < 6:
            pytest.skip("needs Landlock version 6, from Linux 6.12")
        if mode not in runtimes:
            runtimes[mode] = Runtime(
                audit=tmp_path_factory.mktemp("logs"), _layers=MODES[mode], _language=False
            )
        source = f"import ctypes, os, socket\ntry:\n{textwrap.indent(code, ' ')}\n"
        source += "except OSError as error:\n print('refused', error.errno)"
        return runtimes[mode].run(source, limits=Limits(**limits))

    yield attempt
    del os.environ["CODERUNTIME_TEST_CANARY"]
    for runtime in runtimes.values():
        runtime.close()


def refused(result):
    assert result.ok, result.observation
    return result.stdout.split() in (["refused", "1"], ["refused", "13"])  # EPERM or EACCES.


def modes(*more):
    """The modes that must refuse, and "none", where the same code must work: so a typo can't pass."""
    return pytest.mark.parametrize("mode", [*FILTERED, *more, "none"])


@modes("landlock alone")
def test_a_canary_file_cannot_be_read(plain, mode, tmp_path):
    (tmp_path / "canary").write_text(SECRET)
    result = plain(mode, f"print(os.read(os.open({str(tmp_path / 'canary')!r}, os.O_RDONLY), 99))")
    assert refused(result) == (SECRET not in result.stdout) == (mode != "none")
    assert refused(plain(mode, f"os.listdir({str(tmp_path)!r})")) == (mode != "none")


@pytest.mark.parametrize("mode", ["all", "landlock alone"])
def test_the_folders_around_the_library_are_not_readable(plain, mode):
    for path in (pytest.__file__, coderuntime.__file__, __file__, Path(sys.prefix, "pyvenv.cfg")):
        if os.path.exists(path):
            assert refused(plain(mode, f"os.open({str(path)!r}, os.O_RDONLY)")), path
    assert not refused(plain(mode, f"os.open({textwrap.__file__!r}, os.O_RDONLY)"))


@modes("landlock alone")
@pytest.mark.parametrize(
    "code",
    [
        "os.open(new, os.O_WRONLY | os.O_CREAT)",
        "os.write(os.open(old, os.O_WRONLY), b'x')",
        "os.open(old, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(old, 0)",
        "os.unlink(old)",
        "os.rename(old, new)",
        "os.mkdir(new)",
        "os.symlink(old, new)",
    ],
)
def test_nothing_can_be_written(plain, mode, code, tmp_path):
    (tmp_path / "old").write_text("kept")
    result = plain(mode, f"old, new = {str(tmp_path / 'old')!r}, {str(tmp_path / 'new')!r}\n{code}")
    untouched = os.listdir(tmp_path) == ["old"] and (tmp_path / "old").read_text() == "kept"
    assert refused(result) == untouched == (mode != "none")


@modes()
def test_file_modes_cannot_be_changed(plain, mode, tmp_path):
    result = plain(mode, f"os.chmod({str(tmp_path)!r}, 0o777)")
    assert refused(result) == (tmp_path.stat().st_mode & 0o777 != 0o777) == (mode != "none")


@modes("landlock alone")
def test_a_loopback_listener_cannot_be_reached(plain, mode):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(0.01)
        result = plain(mode, f"socket.socket().connect({listener.getsockname()!r})")
        try:
            listener.accept()[0].close()
            reached = True
        except TimeoutError:
            reached = False
    assert refused(result) == (not reached) == (mode != "none")


@modes()
@pytest.mark.parametrize("code", ["socket.socket(type=socket.SOCK_DGRAM)", "socket.socketpair()"])
def test_no_other_socket_can_be_made(plain, mode, code):
    assert refused(plain(mode, code)) == (mode != "none")


@modes("landlock alone")
def test_a_program_cannot_be_started(plain, mode):
    result = plain(mode, "os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0)")
    assert refused(result) == (mode != "none")


@modes()
def test_the_worker_cannot_fork(plain, mode):
    assert refused(plain(mode, "os.fork() or os._exit(0)")) == (mode != "none")


@modes("landlock alone")
def test_a_canary_process_cannot_be_signalled(plain, mode):
    with subprocess.Popen(["sleep", "60"]) as canary:
        result = plain(mode, f"os.kill({canary.pid}, 15)")
        canary.kill()
        assert refused(result) == (canary.wait() == -9) == (mode != "none")


@modes("landlock alone")
def test_the_hosts_environment_and_memory_are_out_of_reach(plain, mode):
    if mode == "none":  # Whether memory can be read unconfined depends on the system's ptrace settings.
        assert not refused(plain(mode, f"os.open('/proc/{os.getpid()}/environ', os.O_RDONLY)"))
        return
    for name in ("environ", "mem", "maps", "cmdline"):
        assert refused(plain(mode, f"os.open('/proc/{os.getpid()}/{name}', os.O_RDONLY)"))
    peek = f"""
        libc, buffer = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(200)
        ours, theirs = ((ctypes.c_size_t * 2)(at, 100) for at in (ctypes.addressof(buffer), {id(SECRET)}))
        if libc.process_vm_readv({os.getpid()}, ours, 1, theirs, 1, 0) < 0:
            raise OSError(ctypes.get_errno(), "")
    """
    assert refused(plain(mode, textwrap.dedent(peek)))


def test_a_worker_holds_no_copy_of_the_hosts_memory(plain):
    """Unconfined, so that it can search all of its own memory. Its own marker shows that the search works."""
    search = f"""
        import re
        marker, found = "canary-" + "f" * 16, set()
        with open("/proc/self/mem", "rb", 0) as memory:
            for line in open("/proc/self/maps").readlines():
                start, end = (int(each, 16) for each in line.split()[0].split("-"))
                if line.split()[1].startswith("rw"):
                    try:
                        found.update(re.findall(rb"canary-[0-9a-f]{{16}}", os.pread(memory.fileno(), end - start, start)))
                    except OSError:
                        pass
        print(sorted(found), {"CODERUNTIME_TEST_CANARY"!r} in os.environ)
    """  # noqa: E501
    assert plain("none", textwrap.dedent(search)).stdout == f"[b'canary-{'f' * 16}'] False\n"


@pytest.mark.parametrize("mode", ["all", "none"])
def test_a_worker_has_no_descriptor_but_its_channel(plain, mode):
    code = "import select\npoll = select.poll()\n[poll.register(fd) for fd in range(60)]\n"
    code += "print([fd for fd, events in poll.poll(0) if not events & select.POLLNVAL])"
    assert plain(mode, code).stdout == "[0, 1, 2, 3]\n"


def test_a_worker_has_no_privileges(make_runtime):
    with make_runtime().session() as session:
        session.run("1")
        status = Path(f"/proc/{session._state.sandbox.worker.pid}/status").read_text()
    facts = dict(line.split(":\t") for line in status.splitlines() if ":\t" in line)
    assert (int(facts["CapEff"], 16), int(facts["CapPrm"], 16)) == (0, 0)
    assert (facts["NoNewPrivs"], facts["Seccomp"]) == ("1", "2")


@pytest.mark.parametrize("mode", ["all", "without landlock", "rlimits alone"])
def test_rlimits_hold_memory(plain, mode):
    assert plain(mode, "bytes(200 << 20)", memory_mb=64).error.kind == "memory"
    assert plain(mode, "bytes(20 << 20)", memory_mb=64).ok


def test_rlimits_cannot_be_raised_again(plain):
    result = plain("all", "import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
    assert result.error.type == "ValueError"


def test_rlimits_alone_stop_files_from_growing(plain, tmp_path):
    result = plain(
        "rlimits alone", f"os.write(os.open({str(tmp_path / 'f')!r}, os.O_WRONLY | os.O_CREAT), b'x')"
    )
    assert (result.stdout, (tmp_path / "f").read_text()) == ("refused 27\n", "")


def test_without_rlimits_the_host_meters_memory(plain):
    result = plain("none", "import time\nheld = b'x' * (100 << 20)\ntime.sleep(30)", memory_mb=32)
    assert (result.error.kind, result.state_lost) == ("memory", True)


@pytest.mark.parametrize("isolation", ["kernel", "process"])
def test_the_log_names_the_confinement_that_was_applied(make_runtime, isolation):
    with make_runtime(isolation=isolation).session() as session:
        applied = records(session.log)[0]["confinement"]
    layers = confinement.available_layers() if isolation == "kernel" else ["rlimits"]
    assert (applied["isolation"], applied["layers"]) == (isolation, layers)


def test_without_seccomp_there_is_no_start_and_without_landlock_there_is(monkeypatch):
    monkeypatch.setattr(kernel, "landlock_abi", lambda: 0)
    assert confinement.available_layers() == ["rlimits", "seccomp"]
    monkeypatch.setattr(kernel, "has_seccomp", lambda: False)
    with pytest.raises(OSError, match=r'seccomp is missing.*isolation="process"'):
        confinement.available_layers()


def test_a_runtime_refuses_to_start_where_libseccomp_does_not_load(make_runtime, tmp_path, monkeypatch):
    (tmp_path / "pyseccomp.py").write_text("raise RuntimeError('Unable to find libseccomp')")
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path[1:]])
    with pytest.raises(ConfinementError, match="apt install libseccomp2"):
        make_runtime()
    assert make_runtime(isolation="process").run("1").value == 1


def test_a_server_that_cannot_start_says_why(make_runtime):
    with pytest.raises(ConfinementError, match="no_such_package"):
        make_runtime(imports=["no_such_package"])
