"""Send files of several sizes through a real `coderuntime serve`, beside a plain copy, and watch its memory.

    python benchmarks/service_files.py [--sizes 10 100 1000] [--review] [--update docs/uploads.md]

Each file is uploaded, written by a task and downloaded, on a new server. Exits 1 if it comes back changed.
"""

import argparse
import hashlib
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness import machine
from service_load import MB, Server, replace_table, serving


def peak_mb(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def round_trip(server: Server, source: Path) -> tuple[float, float, str]:
    """The seconds until the file is in the workspace, those of its download, and that download's digest."""
    began = time.perf_counter()
    with source.open("rb") as file:
        upload_id = server.ask("/api/uploads?name=a", file)["upload_id"]
    task_id = server.ask("/api/tasks", {"code": "uploads[0]", "uploads": [upload_id]})["task_id"]
    while not (task := server.ask(f"/api/tasks/{task_id}?wait=60"))["finished_at"]:
        pass
    if task["status"] != "done":
        sys.exit(f"The task failed: {task['error']}")
    written = time.perf_counter()
    response = server.send(f"/api/tasks/{task_id}/file?path={task['result']['value']}")
    digest = hashlib.file_digest(response, "sha256").hexdigest()
    return written - began, time.perf_counter() - written, digest


def measure(folder: Path, size_mb: int, flags: list[str]) -> str:
    (folder / "workspace").mkdir()
    (small := folder / "small").write_bytes(b"x")
    with (source := folder / "source").open("wb") as file:
        file.writelines(os.urandom(MB) for _ in range(size_mb))
    began = time.perf_counter()
    with source.open("rb") as file, (folder / "copy").open("wb") as copy:
        shutil.copyfileobj(file, copy, MB)
        os.fsync(copy.fileno())
    copied = time.perf_counter() - began
    limits = [f"--max-{each}-mb={size_mb}" for each in ("upload", "task-uploads", "unused-uploads")]
    with serving(
        folder, "--root", "workspace", "--allow", "fs.*", "--audit", "logs", *limits, *flags
    ) as server:
        round_trip(server, small)
        before = peak_mb(server)
        up, down, digest = round_trip(server, source)
        grown = peak_mb(server) - before
    with source.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            sys.exit("The download differs from the upload.")
    return f"| {size_mb:,} | {grown:.0f} | {up:.2f} | {down:.2f} | {copied:.2f} | {up / copied:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 100, 1000], help="In MiB.")
    parser.add_argument("--review", action="store_true", help="Stage the files.")
    parser.add_argument("--update", type=Path, help="Replace the table in this page.")
    options = parser.parse_args()
    lines = [
        f"One round of each size, on {machine()}.",
        "",
        "| File, MiB | Rise in the server's peak memory, MiB | Upload and write, s | Download, s "
        "| Plain copy, s | Upload to copy |",
        "|---|---|---|---|---|---|",
    ]
    for size_mb in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(measure(Path(folder), size_mb, ["--review"] * options.review))
    print(table := "\n".join(lines))
    if options.update:
        replace_table(options.update, "service_files", table)


if __name__ == "__main__":
    main()
