"""What a server tells Prometheus. No label's value comes from a request, a snippet or a policy."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder

from coderuntime.core import logs
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.store import Store
from coderuntime.service import task_log
from coderuntime.service.rows import FINAL, TaskRow, now
from coderuntime.service.store import WAITING, TaskStore

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 7200, 86400)
_DECISIONS = ("allow", "ask", "deny", "invalid")
_STATES = ("queued", "running", "waiting_for_approval", "waiting_for_review")
_OPEN = f"""
    SELECT status AS state, count(*) AS n, min(created_at) AS oldest FROM tasks
    WHERE status IN ('queued', 'running') GROUP BY 1
    UNION ALL
    SELECT CASE WHEN status = 'paused' THEN 'waiting_for_approval' ELSE 'waiting_for_review' END,
    count(*), min(created_at) FROM tasks WHERE {WAITING} GROUP BY 1
"""


class Metrics:
    """The counters are this server's own. The queue is in the store, so every server gives the same."""

    def __init__(self, store: TaskStore, logs: Store, workers: int, running: Callable[[], int]) -> None:
        self._store, self._logs = store, logs
        self._registry = CollectorRegistry()
        self._reader, self._lock = ThreadPoolExecutor(1, "coderuntime-metrics"), threading.Lock()
        self._reading: Future[list[Metric]] | None = None
        self._tasks = self._make(
            Histogram, "task_duration_seconds", "From a task's acceptance to its end.", "status", FINAL
        )
        self._runs = self._make(
            Histogram, "run_duration_seconds", "How long each snippet ran.", "status", ("ok", "error")
        )
        self._decisions = self._make(
            Counter, "policy_decisions", "Calls, by what was decided of them.", "decision", _DECISIONS
        )
        self._answers = self._make(
            Counter,
            "approval_decisions",
            "Requests for approval, by their answer.",
            "decision",
            ("approved", "refused", "unanswered"),
        )
        self._reviews = self._make(
            Counter, "review_decisions", "Reviews of staged changes.", "decision", ("committed", "discarded")
        )
        self._deliveries = self._make(
            Counter, "webhook_attempts", "Tries to deliver the webhook.", "outcome", ("delivered", "failed")
        )
        states = self._make(Gauge, "workers", "This server's workers.", "state", ("busy", "idle"))
        states["busy"].set_function(lambda: min(running(), workers))
        states["idle"].set_function(lambda: max(workers - running(), 0))

    def task_ended(self, task_id: str) -> None:
        """A task ends once, on one server, and its log has each call once however often it was replayed."""
        try:
            if (task := self._store.task(task_id)) is not None:
                self._count_task(task)
        except (AuditError, OSError) as error:  # The task has its result, which no counter may cost it.
            logs.logger().warning(f"the metrics lack part of the task {task_id}: {error}")

    def reviewed(self, outcome: str) -> None:
        self._reviews[outcome].inc()

    def tried_webhook(self, delivered: bool) -> None:
        self._deliveries["delivered" if delivered else "failed"].inc()

    def read_store(self) -> Future[list[Metric]]:
        """Scrapes share a reading that is under way, so a store that hangs ties up one thread."""
        with self._lock:
            if self._reading is None or self._reading.done():
                self._reading = self._reader.submit(self._queue)
            return self._reading

    def render(self, reading: Future[list[Metric]], accept: str) -> tuple[bytes, str]:
        """The body and its type. What the store has not told by now is left out, since 0 would be a lie."""
        told = reading.result() if reading.done() else []
        up = GaugeMetricFamily("coderuntime_store_up", "Whether the task store answered.", bool(told))
        encode, content_type = choose_encoder(accept)
        return encode(_Scrape([up, *told, *self._registry.collect()])), content_type

    def close(self) -> None:
        self._reader.shutdown(wait=False)

    def _make(
        self, kind: Any, name: str, summary: str, label: str, values: tuple[str, ...]
    ) -> dict[str, Any]:
        """All of a metric's series exist from the start, and there can be no others."""
        more = {"buckets": _BUCKETS} if kind is Histogram else {}
        metric = kind(f"coderuntime_{name}", summary, [label], registry=self._registry, **more)
        return {value: metric.labels(value) for value in values}

    def _count_task(self, task: TaskRow) -> None:
        if task.log_start is not None:
            for record in task_log.records(self._logs.log(task.session_id), task.log_start, task.log_end):
                self._count_record(record)
        self._tasks[task.status].observe(_seconds(task.created_at, task.finished_at or now()))

    def _count_record(self, record: Record) -> None:
        if record.event == "call.start" and (decision := record.text("decision")) in _DECISIONS:
            self._decisions[decision].inc()
            # Not from `approval.decision`, which a request that expired does not have.
            if isinstance(answer := record.fields.get("approval"), dict):
                refusal = "refused" if answer.get("by") else "unanswered"
                self._answers["approved" if answer.get("approved") else refusal].inc()
        elif record.event == "run.end":
            status = "ok" if record.text("status") == "ok" else "error"
            self._runs[status].observe((record.number("wall_ms") or 0) / 1000)

    def _queue(self) -> list[Metric]:
        """Nothing if the store is away, which the heartbeat reports."""
        try:
            found = {each["state"]: each for each in self._store.database.read(_OPEN)}
        except AuditError:
            return []
        counts = GaugeMetricFamily(
            "coderuntime_tasks", "Tasks that wait or run, on all servers.", labels=["state"]
        )
        ages = GaugeMetricFamily(
            "coderuntime_oldest_task_age_seconds",
            "Since the oldest task in that state was accepted.",
            labels=["state"],
        )
        for state in _STATES:
            row = found.get(state)
            counts.add_metric([state], row["n"] if row else 0)
            ages.add_metric([state], _seconds(row["oldest"], now()) if row else 0)
        return [counts, ages]


class _Scrape:
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def _seconds(start: str, end: str) -> float:
    """Two servers' clocks may differ."""
    return max((datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds(), 0)
