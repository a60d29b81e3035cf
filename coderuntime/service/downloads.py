"""A file that a task wrote, as an attachment that no browser will display or run."""

import re
from pathlib import PurePosixPath
from urllib.parse import quote

from starlette.responses import StreamingResponse

from coderuntime.service.task_files import TaskFiles
from coderuntime.text import visible


def attachment(files: TaskFiles, path: str) -> StreamingResponse:
    content = files.content(path)
    headers = {
        "Content-Disposition": disposition(path),
        "Content-Length": str(content.size),
        "Content-Security-Policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
    }
    return StreamingResponse(content.blocks(), headers=headers, media_type="application/octet-stream")


def disposition(path: str) -> str:
    """The name keeps its letters, but nothing that ends a header, names a folder or hides its ending."""
    name = re.sub(r'[\\"]', "_", PurePosixPath(path).name)
    if visible(name, one_line=True) != name:
        name = "".join(c if visible(c, one_line=True) == c else "_" for c in name)
    plain = re.sub(r"[^A-Za-z0-9 ._()+,=@-]", "_", name)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"
