"""Documents for the page's frame: a preview of a file, or the audit report."""

from dataclasses import dataclass

from coderuntime.service import previews
from coderuntime.service.refusals import Refusal
from coderuntime.service.rows import TaskRow
from coderuntime.service.service import Service
from coderuntime.service.task_files import TaskFiles


@dataclass(frozen=True, slots=True)
class Document:
    html: str
    policy: str
    """Its Content-Security-Policy."""


def files_of(service: Service, task: TaskRow) -> TaskFiles:
    return TaskFiles(service.logs.log(task.session_id), task.log_start, task.log_end, service.options.root)


def preview(service: Service, task: TaskRow, path: str) -> Document:
    return Document(previews.prepare(files_of(service, task), path)(), previews.POLICY)


def require_log(service: Service, task: TaskRow) -> None:
    if not service.logs.log(task.session_id).size():
        raise Refusal(404, "The task has no log: it has not begun, or the log was pruned.")


def report(service: Service, task: TaskRow) -> Document:
    from coderuntime.audit.report import content_security_policy, report_of

    require_log(service, task)
    # A ticket does not say who holds it.
    html = report_of([service.logs.log(task.session_id)], service.options.key, discreet=True)
    return Document(html, f"sandbox allow-scripts; {content_security_policy()}")
