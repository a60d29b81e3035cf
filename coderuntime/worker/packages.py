"""What particular packages need in order to work confined."""

import asyncio
import io
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from coderuntime.core.isolation import grants
from coderuntime.worker import fallback, fonts, machine, timezones

IMPLIED = {"matplotlib": ("mpl_toolkits", "numpy"), "pandas": ("numpy",)}
"""Modules that a snippet may import along with a package."""
COMPANIONS = {
    "scipy": ("numpy",),
    "seaborn": ("matplotlib", "mpl_toolkits", "numpy", "pandas"),
    "sklearn": ("joblib", "numpy", "scipy"),
    "statsmodels": ("numpy", "pandas", "scipy"),
}
"""The same, from the level that has "libraries"."""
OPTIONAL = {
    "bs4": ("html5lib", "lxml"),
    "duckdb": ("pandas", "pyarrow", "pytz"),
    "openpyxl": ("PIL", "defusedxml", "lxml"),
    "pandas": (
        "bs4", "jinja2", "lxml", "matplotlib", "odf", "openpyxl", "pyarrow", "python_calamine", "pyxlsb",
        "scipy", "tabulate", "xlrd", "xlsxwriter", "zstandard",
    ),
    "polars": ("fastexcel", "openpyxl", "pandas", "pyarrow", "xlsxwriter"),
    "pyarrow": ("numpy", "pandas"),
    "pypdf": ("PIL", "cryptography", "fontTools"),
    "seaborn": ("scipy", "statsmodels"),
    "sklearn": ("matplotlib", "pandas"),
    "statsmodels": ("matplotlib",),
}  # fmt: skip
"""Packages that a package uses if they are installed."""
LARGE = frozenset({"matplotlib", "pandas", "scipy", "statsmodels"})
"""Too slow to load for an optional package's sake, or where every module must be loaded beforehand."""
EARLY = ("numpy", "PIL.Image", "openpyxl", "pyarrow", "pandas")
"""Loaded before the fork even where they are only optional, since `adjust` changes them."""
# Loaded on first use, which would cost every session tens of milliseconds or more, and part of its memory.
LAZY = {
    "matplotlib": (
        "PIL.JpegImagePlugin", "PIL.PngImagePlugin", "matplotlib.backends.backend_agg",
        "matplotlib.backends.backend_svg", "matplotlib.pyplot",
    ),
    "numpy": ("numpy.fft", "numpy.linalg", "numpy.ma", "numpy.random", "numpy.rec"),
    "pandas": (
        "pandas.io.formats.csvs", "pandas.io.formats.excel", "pandas.io.formats.string", "pyarrow.dataset",
        "pyarrow.parquet",
    ),
    "pyarrow": ("pyarrow.compute", "pyarrow.csv", "pyarrow.dataset", "pyarrow.parquet"),
    "reportlab": ("reportlab.platypus",),  # It looks for fonts in dozens of folders as it loads.
    "scipy": ("scipy.optimize", "scipy.stats"),
    "sklearn": ("sklearn.cluster", "sklearn.ensemble", "sklearn.linear_model", "sklearn.model_selection"),
    "statsmodels": ("statsmodels.api", "statsmodels.formula.api"),
}  # fmt: skip
# By itself jemalloc starts threads, has four arenas for each core, and never gives addresses back.
# Memory that is given back costs page faults when it is next needed, and huge pages make those few.
_JEMALLOC = "narenas:1,retain:false,background_thread:false,thp:always"
_ENVIRONMENT = {
    # A sum that is split over threads depends on their number, and a replay may be on another machine.
    **dict.fromkeys(("MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    **dict.fromkeys(("ARROW_IO_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS"), str(machine.CORES)),
    **dict.fromkeys(("DUCKDB_JE_MALLOC_CONF", "JE_ARROW_MALLOC_CONF", "_RJEM_MALLOC_CONF"), _JEMALLOC),
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # Its own reserves a gigabyte of addresses.
    "AWS_EC2_METADATA_DISABLED": "true",  # Or pyarrow keeps asking for credentials.
    **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
    "JOBLIB_MULTIPROCESSING": "0",
    "MPLBACKEND": "agg",
    "SQLITE_TMPDIR": "/tmp",
    **fonts.search_path(),
}
# scikit-learn reads frames through narwhals, whose other parts would import packages that nobody named.
_PLUGINS = (
    "PIL",
    "dateutil",
    "et_xmlfile",
    "narwhals._interchange",
    "narwhals._pandas_like",
    "narwhals.stable",
)
_NOT_DATA = frozenset({".a", ".h", ".pxd", ".pxi", ".py", ".pyc", ".pyi", ".pyx", ".so"})


def start(names: Collection[str], may_open: bool) -> None:
    """Before the packages are imported."""
    os.environ.update(_ENVIRONMENT)
    if "matplotlib" in names and grants.location("matplotlib"):
        fonts.start_matplotlib(may_open)


def adjust() -> None:
    """After they are."""
    if common := sys.modules.get("pandas.io.common"):
        # caps.fs creates folders, and a policy may allow a write without allowing a look at its folder.
        vars(common)["check_parent_directory"] = lambda path: None
    if pandas := sys.modules.get("pandas"):
        _guard_arrow_formats()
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
    if sheets := sys.modules.get("openpyxl.worksheet._writer"):
        vars(sheets)["xmlfile"] = _opening_in_python(sheets.xmlfile)
    if fourier := sys.modules.get("scipy.fft"):
        fourier.fft([0, 1])  # It counts the cores on first use, in a way that only native files can answer.
    if arrow := sys.modules.get("pyarrow"):
        arrow.set_cpu_count(machine.CORES)  # It would follow OMP_NUM_THREADS. This starts no thread.
    if polars := sys.modules.get("polars"):
        polars.LazyFrame.collect_async = _at_once(polars.LazyFrame.collect)
        vars(polars)["collect_all_async"] = _at_once(polars.collect_all)
    # Later versions of dateutil follow zoneinfo's search path by themselves.
    if folders := getattr(sys.modules.get("dateutil.tz.tz"), "TZPATHS", None):
        folders[:] = [timezones.folder()]


def plugins() -> list[str]:
    """Dependencies that load their own parts on first use."""
    return [name for name in _PLUGINS if name.partition(".")[0] in sys.modules]


def data_files(names: Collection[str]) -> Iterator[str]:
    """The files that these packages may open as they run."""
    for folder in (each for name in ("tzdata", *names) for each in grants.location(name)):
        for path in Path(folder).rglob("*"):
            is_code = _NOT_DATA.intersection(path.suffixes)
            if (
                not is_code
                and not {"include", "tests"} & {*path.relative_to(folder).parts}
                and path.is_file()
            ):
                yield str(path)


def _guard_arrow_formats() -> None:
    """Arrow waits for ever on a thread that it could not start. Each of these asks for it before all else."""
    for name, what in (
        ("parquet", "Parquet"),
        ("feather_format", "Feather"),
        ("orc", "ORC"),
        ("parsers.arrow_parser_wrapper", 'engine="pyarrow"'),
        ("json._json", 'engine="pyarrow"'),
    ):
        if ask := getattr(module := sys.modules.get(f"pandas.io.{name}"), "import_optional_dependency", None):
            instead = "Use CSV, JSON or Excel, with the default engine."
            vars(module)["import_optional_dependency"] = fallback.refusing(ask, what, instead)


def _at_once(collect: Callable[..., Any]) -> Callable[..., Any]:
    """No thread can wake the event loop, so the query is run as `asyncio.to_thread` would run it."""

    def start(*args: Any, gevent: bool = False, **options: Any) -> Any:
        return asyncio.get_event_loop().run_in_executor(None, lambda: collect(*args, **options))

    return start


def _opening_in_python(xmlfile: Callable[..., Any]) -> Callable[..., Any]:
    """lxml opens a path in native code, which not every machine can route."""

    @contextmanager
    def opened(target: Any) -> Iterator[Any]:
        if isinstance(target, str) and fallback.applies():
            with open(target, "wb") as file, xmlfile(file) as writer:
                yield writer
        else:
            with xmlfile(target) as writer:
                yield writer

    return opened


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
