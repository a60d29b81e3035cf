"""The `coderuntime` command with a scripted model, and with threads that stop at chosen points.

While the folder `parked` exists, a task whose first line is `# POINT NAME` stops at POINT and leaves a file
NAME there. One kill or freeze then finds a task at every point.
"""

import gc
import sys
import threading
import time
from pathlib import Path

from coderuntime import Capability

shop = Capability("shop", "A shop.")
current = threading.local()


def park(name):
    if Path("parked").is_dir():
        Path("parked", name).touch()
        while Path("parked").is_dir():
            time.sleep(0.5)


def count(name):
    with open("effects.txt", "a") as file:
        file.write(f"{name}\n")


@shop.action
def order(name: str, hang: str = "") -> str:
    count(name)
    if hang:
        park(hang)
    return name


@shop.action
def refund(name: str) -> str:
    count(name)
    return name


@shop.action(effect="read")
def wait(name: str) -> None:
    park(name)


@shop.action(effect="read", sensitive=["return"])
def password() -> str:
    return "correct horse battery"


def at(point):
    words = getattr(current, "text", "").partition("\n")[0].split()
    if words[1:2] == [point]:
        park(words[2])


def wrap(owner, name, before="", after="", task=None):
    original = getattr(owner, name)

    def wrapper(*args, **options):
        if task is not None:
            current.text = task(*args).text
        at(before)
        result = original(*args, **options)
        at(after)
        return result

    setattr(owner, name, wrapper)


if __name__ == "__main__":
    gc.disable()  # It would take a fifth of the start, and this process is short-lived.
    sys.path[0] = str(Path(__file__).parents[1])
    from service.echo import EchoModel

    from coderuntime.cli import main, model_options
    from coderuntime.core.journal.writer import LogWriter
    from coderuntime.service.attempts import Attempts
    from coderuntime.service.upkeep import Upkeep

    model_options.make_model = lambda *_: EchoModel()
    wrap(Attempts, "_advance", "accepted", "ended", task=lambda self, job, task, row: task)
    wrap(LogWriter, "create", after="empty-log")
    wrap(Attempts, "_begin", "opened", "marked")
    wrap(Attempts, "_settle", "closed")
    wrap(Upkeep, "catch_up", "decided", task=lambda self, task, turn: task)
    main.main()
