"""Which layers of confinement work on this machine."""

import sys
from dataclasses import dataclass

from coderuntime.core.isolation import kernel


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    works: bool
    detail: str
    fix: str = ""


def layers() -> list[Layer]:
    if sys.platform != "linux":
        fix = "Run on Linux, for example in a virtual machine or container."
        return [
            Layer(name, False, f"not on {sys.platform}", fix) for name in ("rlimits", "landlock", "seccomp")
        ]
    return [Layer("rlimits", True, "memory, open files, processes and file size"), _landlock(), _seccomp()]


def _landlock() -> Layer:
    if abi := kernel.landlock_abi():
        return Layer("landlock", True, f"version {abi}: workers read only the library files that they need")
    return Layer(
        "landlock",
        False,
        "missing, so workers open no files at all and start with every allowed module loaded",
        "Use Linux 5.13 or later, with `landlock` in the `lsm=` boot parameter.",
    )


def _seccomp() -> Layer:
    if not kernel.has_seccomp():
        fix = "Use a kernel with CONFIG_SECCOMP_FILTER, and a container profile that allows prctl."
        return Layer("seccomp", False, "the kernel takes no syscall filter", fix)
    try:
        import pyseccomp  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        fix = "Install libseccomp (Debian: apt install libseccomp2) and the pyseccomp package."
        return Layer("seccomp", False, f"libseccomp did not load: {error}", fix)
    return Layer("seccomp", True, "no network, processes, threads, signals or writes")
