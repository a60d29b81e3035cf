"""What numpy, pandas and matplotlib need in order to work confined."""

import os
import sys
from collections.abc import Collection, Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from coderuntime.worker import library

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
    if zones := sys.modules.get("dateutil.tz.tz"):
        zones.TZPATHS[:] = [library.zones()]


def plugins() -> list[str]:
    """Dependencies that load their own parts on first use."""
    return [name for name in ("PIL", "dateutil", "et_xmlfile") if name in sys.modules]


def data_files() -> Iterator[str]:
    """The files that the loaded packages open as they run."""
    folders = [Path(library.zones()).parent]
    if matplotlib := sys.modules.get("matplotlib"):
        folders.append(Path(matplotlib.get_data_path(), "fonts"))
    for folder in folders:
        yield from (str(path) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")


def _start_matplotlib() -> None:
    """With its own fonts and default settings, so that a chart is the same on every machine."""
    with TemporaryDirectory() as settings:
        os.environ.update(MPLBACKEND="agg", MPLCONFIGDIR=settings, MPL_IGNORE_SYSTEM_FONTS="1")
        fonts = import_module("matplotlib.font_manager").fontManager
        import_module("matplotlib.pyplot").switch_backend("agg")
    own = sys.modules["matplotlib"].get_data_path()
    for known in (fonts.ttflist, fonts.afmlist):
        known[:] = [font for font in known if font.fname.startswith(own)]
