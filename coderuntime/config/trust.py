"""Which project files the user has trusted.

Trust is bound to a file's place and content, and to the content of the policies and code that it names.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from coderuntime.core.errors import ConfigError
from coderuntime.folders import user_folder as user_folder

FILE_NAME = "coderuntime.toml"


def fingerprint(text: str, named: Iterable[str]) -> str:
    """Of the very text that was parsed, so that the file can't change between check and use."""
    parts: list[Any] = [text]
    for path in sorted(set(named)):
        try:
            content = hashlib.sha256(Path(path).read_bytes()).hexdigest() if os.path.isfile(path) else None
        except OSError:
            content = None
        parts.append([path, content])
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def trusted_fingerprint(path: Path, folder: Path) -> str | None:
    try:
        return _record(path, folder).read_text(errors="replace").partition(" ")[0]
    except OSError:
        return None


def trust(path: Path, digest: str, folder: Path) -> None:
    record = _record(path, folder)
    try:
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.write_bytes(f"{digest} ".encode() + os.fsencode(path) + b"\n")
    except OSError as error:
        raise ConfigError(f"Can't record the trust in {record.parent}: {error.strerror}.") from None


def distrust(path: Path, folder: Path) -> None:
    try:
        _record(path, folder).unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"Can't remove the record of trust from {folder}: {error.strerror}.") from None


def _record(path: Path, folder: Path) -> Path:
    return folder / "trusted" / hashlib.sha256(os.fsencode(path)).hexdigest()
