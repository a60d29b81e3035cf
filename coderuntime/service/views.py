"""Documents for the page's frame: a preview of a file, or the audit report."""

import base64
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from coderuntime.service.refusals import Refusal
from coderuntime.service.rows import TaskRow
from coderuntime.service.service import Service
from coderuntime.service.task_files import MOST_BYTES, TaskFiles
from coderuntime.text import to_text

_PAGES = (".html", ".htm")
_IMAGES = {".svg": "svg+xml", ".jpg": "jpeg"} | {f".{x}": x for x in ("png", "jpeg", "gif", "webp", "avif")}
# No scripts: with them a page reaches the network by WebRTC, which no policy of the browser's stops.
_PREVIEW_POLICY = (
    "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; font-src data:; "
    "media-src data:; base-uri 'none'; form-action 'none'"
)
# Nor does that policy stop a hint to connect early, a link or a nested document from opening a connection.
_CONNECTS = re.compile(r"<(?=(?:link|meta|base|i?frame|fencedframe|object|embed|set|animate)[\s/>])", re.I)
_LINKS = re.compile(r"""href(?=\s*=(?!\s*["']?(?:#|data:)))""", re.I)
_PICTURE = (
    "<!doctype html><title>Preview</title><style>body{margin:0;min-height:100vh;display:grid;"
    "place-items:center;background:repeating-conic-gradient(#eee 0 25%%,#fff 0 50%%) 0 0/20px 20px}"
    'img{max-width:100%%}</style><img alt="The file that the task wrote" src="data:image/%s;base64,%s">'
)


@dataclass(frozen=True, slots=True)
class Document:
    html: str
    policy: str
    """Its Content-Security-Policy."""


def is_previewable(path: str) -> bool:
    return _suffix(path) in (*_PAGES, *_IMAGES)


def files_of(service: Service, task: TaskRow) -> TaskFiles | None:
    return (
        None
        if task.log_start is None
        else TaskFiles(service.logs.log(task.session_id), task.log_start, task.log_end)
    )


def preview(service: Service, task: TaskRow, path: str) -> Document:
    files = files_of(service, task)
    if files is None or path not in files.digests or not is_previewable(path):
        raise Refusal(404, "The task wrote no HTML, SVG or image file of that name.")
    if (data := files.content(path, service.options.root)) is None:
        raise Refusal(
            409,
            f"The file can't be shown: it is over {MOST_BYTES >> 20} MiB, or part of it is older than the "
            "task and has since changed, is still staged, or is not for the task to read.",
        )
    if (image := _IMAGES.get(_suffix(path))) is not None:
        return Document(_PICTURE % (image, base64.b64encode(data).decode()), _PREVIEW_POLICY)
    return Document(disarmed(to_text(data, errors="replace")), _PREVIEW_POLICY)


def disarmed(html: str) -> str:
    """Rename what could connect. A browser spells tags and attributes one way only, so none can hide."""
    return _LINKS.sub("href-off", _CONNECTS.sub("<wbr hidden ", html))


def require_log(service: Service, task: TaskRow) -> None:
    if not service.logs.log(task.session_id).size():
        raise Refusal(404, "The task has no log: it has not begun, or the log was pruned.")


def report(service: Service, task: TaskRow) -> Document:
    from coderuntime.audit.report import content_security_policy, render_report

    require_log(service, task)
    html = render_report(service.logs.log(task.session_id), service.options.key)
    return Document(html, f"sandbox allow-scripts; {content_security_policy()}")


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()
