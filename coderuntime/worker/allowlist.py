"""Which modules a snippet may import, which of their names it sees, and what to use for the rest."""

from collections.abc import Collection

from coderuntime.core.isolation import grants
from coderuntime.worker import levels


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# With their public submodules.
STANDARD = _words("""
    __future__ abc annotationlib argparse array ast asyncio audioop base64 binascii bisect builtins bz2
    calendar cmath cmd codecs collections colorsys compression concurrent configparser contextlib contextvars
    copy copyreg cProfile csv dataclasses datetime decimal difflib dis doctest email encodings enum errno
    filecmp fileinput fnmatch fractions functools gc genericpath getopt gettext glob graphlib gzip hashlib
    heapq hmac html imghdr inspect io ipaddress itertools json keyword locale logging lzma marshal math
    mimetypes ntpath numbers opcode operator optparse os pathlib pickle pickletools platform plistlib
    posixpath pprint pstats queue quopri random re reprlib sched secrets shlex shutil sqlite3 stat statistics
    string stringprep struct symtable sys tarfile tempfile textwrap threading time timeit token tokenize
    tomllib traceback tracemalloc types typing unicodedata unittest uuid warnings wave weakref xml zipfile
    zlib zoneinfo
""")
# Without them: their siblings do I/O.
SINGLE = _words("""
    http http.cookies importlib urllib urllib.error urllib.parse urllib.robotparser wsgiref wsgiref.headers
    wsgiref.util
""")
_WITH_LIBRARIES = _words("importlib.metadata")
_WITH_WEB = _words("http.client http.cookiejar urllib.request urllib.response")
WEB = _words("certifi httpx requests urllib3")
"""Packages that need not be named, where they are installed."""
NEED_NATIVE = _words("duckdb polars pyarrow")
"""Packages that fail or hang without native files and threads."""
_EXCEPTED = _words("""
    asyncio.subprocess concurrent.futures.interpreter concurrent.futures.process concurrent.interpreters
""")

# Modules that show only these names.
ONLY = {
    "gc": _words("collect disable enable get_count get_threshold isenabled is_tracked set_threshold"),
    "importlib": _words("import_module invalidate_caches"),
    "importlib.metadata": _words("PackageNotFoundError distributions metadata requires version"),
    "os": _words("""
        EX_OK F_OK PathLike R_OK SEEK_CUR SEEK_END SEEK_SET W_OK X_OK access altsep chdir cpu_count
        curdir defpath devnull environ error extsep fsdecode fsencode fspath get_terminal_size getcwd
        getenv getpid linesep listdir lstat makedirs mkdir name pardir path pathsep remove removedirs rename
        renames replace rmdir scandir sep stat stat_result strerror terminal_size unlink urandom walk
    """),
    "subprocess": _words("""
        CalledProcessError CompletedProcess DEVNULL PIPE STDOUT SubprocessError TimeoutExpired list2cmdline
    """),
    "sys": _words("""
        api_version argv builtin_module_names byteorder exc_info exception exit flags float_info
        float_repr_style get_int_max_str_digits getdefaultencoding getfilesystemencoding getrecursionlimit
        getrefcount getsizeof hash_info hexversion implementation int_info intern is_finalizing maxsize
        maxunicode path platform set_int_max_str_digits setrecursionlimit stdlib_module_names version
        version_info warnoptions
    """),
}
# What they show besides, from the level that has the feature.
LATER: dict[str, levels.Feature] = {
    "os.chmod": "modes",
    "os.popen": "commands",
    "os.system": "commands",
    "os.utime": "modes",
    "sys.executable": "commands",
}
# What `os` shows besides, in a run that can have descriptors.
ON_DESCRIPTORS = _words("close fdopen fstat fsync ftruncate lseek read write")
WITH_DESCRIPTORS = ON_DESCRIPTORS | _words("O_APPEND O_CREAT O_EXCL O_RDONLY O_RDWR O_TRUNC O_WRONLY open")
# Modules that show all but these.
HIDDEN = {
    "asyncio": _words("""
        create_subprocess_exec create_subprocess_shell open_connection open_unix_connection start_server
        start_unix_server
    """),
    "inspect": _words("""
        currentframe getclosurevars getcoroutinelocals getgeneratorlocals getinnerframes getmodule
        getouterframes stack trace
    """),
    "traceback": _words("walk_stack walk_tb"),
}

_NO_SSL = "Leave it out: caps.http makes each request of urllib, requests and httpx, and checks certificates."
_PROGRAMS = _words("""
    create_subprocess_exec create_subprocess_shell execl execv execve execvp fork kill posix_spawn pty spawnl
    spawnv
""")
_MENU = "help(caps) lists what this session offers"
_ADVICE = {
    f"There is no direct network access: use caps, such as caps.http. {_MENU}.": _words("""
        aiohttp ftplib http httpx imaplib open_connection open_unix_connection poplib requests smtplib socket
        socketserver ssl start_server start_unix_server urllib urllib3 webbrowser websockets xmlrpc
    """),
    f"Programs can't be started directly: use caps, such as caps.shell. {_MENU}.": _PROGRAMS
    # Older levels lack these, and a package never has them.
    | _words("popen subprocess system"),
    "For concurrent calls use caps.<capability>.<action>.map(items), or asyncio.gather.": _words(
        "_thread concurrent joblib multiprocessing"
    ),
    f"For files use open(), pathlib or caps.fs. {_MENU}.": _words(
        "chmod chown dbm fcntl fdopen fsync link mmap open read readlink shelve symlink utime write"
    ),
    "display() is built in. It shows a figure or an image, and prints anything else.": _words("IPython"),
    "Use zoneinfo and datetime.": _words("dateutil pytz"),
}


def is_allowed(name: str, extra: Collection[str]) -> bool:
    """Whether a snippet may import `name`, given the top-level names that the application added."""
    root, *rest = name.split(".")
    if root in extra or name in SINGLE or (name in _WITH_LIBRARIES and levels.has("libraries")):
        return True
    if name == "subprocess":
        return levels.has("commands")
    if name in _WITH_WEB or (root in WEB and root in grants.web_packages()):
        return levels.has("web")
    return root in STANDARD and name not in _EXCEPTED and not any(part.startswith("_") for part in rest)


def advice(name: str, extra: Collection[str] = ()) -> str:
    """What to use instead of a module or function."""
    if name == "ssl" and levels.has("web"):
        return _NO_SSL
    if name.rpartition(".")[2] in _PROGRAMS and levels.has("commands"):
        return "Use subprocess.run, which calls caps.shell."
    for part in reversed(name.split(".")):
        for text, names in _ADVICE.items():
            if part in names:
                return text
    added = "".join(f", {each}" for each in sorted(extra))
    return f"Use the pure standard library{added}, and caps for anything outside the sandbox. {_MENU}."
