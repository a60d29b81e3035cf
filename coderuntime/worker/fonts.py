"""The machine's fonts, beside matplotlib's own.

Only the system's folders count. Fonts are parsed before anything is confined, and a session may be able to
write to a home folder.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

from coderuntime.core.isolation import grants
from coderuntime.worker import levels

_ONLY_ITS_OWN = "MPL_IGNORE_SYSTEM_FONTS"
_machines: list[Any] = []


def start_matplotlib(may_open: bool) -> None:
    """With its default settings, so that a chart that names no font is the same on every machine."""
    with TemporaryDirectory() as settings:
        os.environ.update({"MPLCONFIGDIR": settings, _ONLY_ITS_OWN: "1"})
        fonts = import_module("matplotlib.font_manager")
        import_module("matplotlib.pyplot").switch_backend("agg")
    own, known = sys.modules["matplotlib"].get_data_path(), fonts.fontManager.ttflist
    for each in (known, fonts.fontManager.afmlist):
        each[:] = [font for font in each if font.fname.startswith(own)]
    del os.environ[_ONLY_ITS_OWN]
    count, names = len(known), {font.name for font in known}
    for path in sorted(fonts.findSystemFonts(grants.FONTS) if may_open else ()):
        if os.path.realpath(path).startswith(grants.FONTS):  # A worker can't follow a link that leads out.
            with suppress(Exception):  # Not a font that it can draw with.
                fonts.fontManager.addfont(path)
    known[count:] = _machines[:] = [font for font in known[count:] if font.name not in names]


def search_path() -> dict[str, str]:
    """The variables that send Pillow to those folders, and to no others."""
    parents = [os.path.dirname(folder) for folder in grants.FONTS]
    return {"XDG_DATA_HOME": parents[0], "XDG_DATA_DIRS": ":".join(parents[1:])}


def follow_level() -> None:
    """Hide the machine's fonts from a run whose level had none, and show them again afterwards."""
    if not _machines or levels.has("libraries") != (_ONLY_ITS_OWN in os.environ):
        return
    manager = sys.modules["matplotlib.font_manager"].fontManager
    if os.environ.pop(_ONLY_ITS_OWN, None):
        manager.ttflist += _machines
    else:
        os.environ[_ONLY_ITS_OWN] = "1"
        del manager.ttflist[-len(_machines) :]
    manager._findfont_cached.cache_clear()
