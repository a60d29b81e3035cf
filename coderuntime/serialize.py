"""Results as JSON, for `run --json` and the service. Values are tagged as they are in the log."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from coderuntime import pictures
from coderuntime.core.results import ApprovalRequest, CallRecord, Result
from coderuntime.core.wire.values import to_json


def result_to_json(result: Result) -> dict[str, Any]:
    return {
        "status": result.status,
        "ok": result.ok,
        "value": to_json(result.value),
        "value_repr": result.value_repr,
        "stdout": result.stdout,
        "stderr": result.stderr,
        "error": result.error and asdict(result.error),
        "calls": [call_to_json(call) for call in result.calls],
        "state_lost": result.state_lost,
        "recovery": result.recovery and asdict(result.recovery),
        "pending": [request_to_json(request) for request in result.pending],
        "observation": result.observation,
        "session_id": result.session_id,
        "finished": result.finished,
        "outputs": [{"mime": each.mime, "data": pictures.base64(each)} for each in result.outputs],
    }


def call_to_json(call: CallRecord) -> dict[str, Any]:
    return {**_plain(call), "args": _arguments(call.args), "resources": list(call.resources)}


def request_to_json(request: ApprovalRequest) -> dict[str, Any]:
    return {
        **_plain(request),
        "labels": dict(request.labels),
        "args": _arguments(request.args),
        "resources": list(request.resources),
        "expires_at": request.expires_at.isoformat(),
    }


def _plain(record: CallRecord | ApprovalRequest) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)}


def _arguments(args: Mapping[str, Any]) -> Any:
    # Arguments too large for a log line are a reference to their file, and stay one.
    return dict(args) if args.keys() == {"$sha256"} else to_json(dict(args))
