"""What numpy, pandas and matplotlib need in order to work confined."""

import io
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from coderuntime.worker import timezones

IMPLIED = {"matplotlib": ("mpl_toolkits", "numpy"), "pandas": ("numpy",)}
"""Modules that a snippet may import along with a package."""
OPTIONAL = {"pandas": ("jinja2", "openpyxl", "pyarrow", "tabulate", "xlrd")}
"""Packages that a package uses if they are installed."""
# Loaded on first use, which would cost every session tens of milliseconds, or with native code.
LAZY = {
    "matplotlib": (
        "PIL.JpegImagePlugin", "PIL.PngImagePlugin", "matplotlib.backends.backend_agg",
        "matplotlib.backends.backend_svg", "matplotlib.pyplot",
    ),
    "numpy": ("numpy.fft", "numpy.linalg", "numpy.ma", "numpy.random", "numpy.rec"),
    "pandas": ("openpyxl", "pandas.io.formats.csvs", "pandas.io.formats.excel", "pandas.io.formats.string"),
}  # fmt: skip


def start(names: Collection[str]) -> None:
    """Before the packages are imported."""
    if "matplotlib" in names:
        _start_matplotlib()


def adjust() -> None:
    """After they are."""
    if common := sys.modules.get("pandas.io.common"):
        # caps.fs creates folders, and a policy may allow a write without allowing a look at its folder.
        vars(common)["check_parent_directory"] = lambda path: None
    if pandas := sys.modules.get("pandas"):
        with suppress(KeyError):  # With threads, read_csv wants to map the file by its descriptor.
            pandas.set_option("mode.max_threads", 1)
    if source := sys.modules.get("numpy.lib._datasource"):
        # The original first probes for the file under several names, which a policy may well not allow.
        def open_by_suffix(path: str, mode: str = "r", destpath: object = None, **text: Any) -> Any:
            openers, suffix = source._file_openers, os.path.splitext(path)[1]
            return openers[suffix if suffix in list(openers.keys()) else None](path, mode=mode, **text)

        vars(source)["open"] = open_by_suffix
    if images := sys.modules.get("PIL.Image"):
        images.Image.save = _saving_once(images.Image.save)
    # Later versions of dateutil follow zoneinfo's search path by themselves.
    if folders := getattr(sys.modules.get("dateutil.tz.tz"), "TZPATHS", None):
        folders[:] = [timezones.folder()]


def plugins() -> list[str]:
    """Dependencies that load their own parts on first use."""
    return [name for name in ("PIL", "dateutil", "et_xmlfile") if name in sys.modules]


def data_files() -> Iterator[str]:
    """The files that the loaded packages open as they run."""
    folders = [Path(timezones.folder()).parent]
    if matplotlib := sys.modules.get("matplotlib"):
        folders.append(Path(matplotlib.get_data_path(), "fonts"))
    for folder in folders:
        yield from (str(path) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")


def _saving_once(save: Callable[..., None]) -> Callable[..., None]:
    """Pillow asks whether a file exists before writing it, which a write-only policy would log as refused."""

    def save_once(image: Any, fp: Any, *args: Any, **options: Any) -> None:
        if not isinstance(fp, (str, os.PathLike)) or options.get("append"):
            return save(image, fp, *args, **options)
        buffer = io.BytesIO()
        vars(buffer)["name"] = os.fspath(fp)  # Its suffix picks the format.
        save(image, buffer, *args, **options)
        Path(fp).write_bytes(buffer.getvalue())

    return save_once


def _start_matplotlib() -> None:
    """With its own fonts and default settings, so that a chart is the same on every machine."""
    with TemporaryDirectory() as settings:
        os.environ.update(MPLBACKEND="agg", MPLCONFIGDIR=settings, MPL_IGNORE_SYSTEM_FONTS="1")
        fonts = import_module("matplotlib.font_manager").fontManager
        import_module("matplotlib.pyplot").switch_backend("agg")
    own = sys.modules["matplotlib"].get_data_path()
    for known in (fonts.ttflist, fonts.afmlist):
        known[:] = [font for font in known if font.fname.startswith(own)]
