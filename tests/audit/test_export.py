import csv
import io
import json
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from audit_support import FIXTURES, Script, audit, copy_fixtures


def test_csv_and_json_lines_hold_the_same_calls(tmp_path):
    assert audit("export", FIXTURES, "--label", "customer=c42", "-o", tmp_path / "calls.csv").status == 0
    with open(tmp_path / "calls.csv", newline="") as file:
        table = list(csv.DictReader(file))
    lines = [json.loads(line) for line in audit("export", FIXTURES / "refunds.jsonl").out.splitlines()]
    assert len(table) == len(lines) == 8
    assert list(table[0]) == list(lines[0])
    assert [table[3][name] for name in ("resources", "by", "approved")] == [
        "orders/1042",
        "duty-manager",
        "false",
    ]
    assert stat.S_IMODE((tmp_path / "calls.csv").stat().st_mode) == 0o600


def test_records_are_exported_whole():
    log = FIXTURES / "paused.jsonl"
    exported = audit("export", log, "--records").out.splitlines()
    assert list(map(json.loads, exported)) == list(map(json.loads, log.read_text().splitlines()))


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "\r=1", "\uff1d1", "a;=1", "a\n=1"]
)
@pytest.mark.parametrize("delimiter", ",;")
def test_no_cell_is_a_formula(tmp_path, text, delimiter):
    log = Script(tmp_path, labels={text: text}).call(text, text, rule=text).finish()
    rows = list(csv.reader(io.StringIO(audit("export", log, "--format", "csv").out), delimiter=delimiter))
    assert len(rows) == 2
    assert [cell for cell in rows[1] if cell.lstrip().startswith(tuple("=+-@\uff1d"))] == []


def test_an_export_never_replaces_a_log(tmp_path):
    log = copy_fixtures(tmp_path) / "refunds.jsonl"
    assert audit("export", log, "-o", log).status == 2
    assert log.read_bytes() == (FIXTURES / log.name).read_bytes()


@pytest.fixture
def collector():
    service = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = service.ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            spans.extend(
                span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans
            )
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_spans_reach_a_collector_as_a_tree_with_no_arguments(collector):
    address, spans = collector
    assert audit("export", FIXTURES, "--endpoint", f"{address}/v1/traces").status == 0
    by_id = {span.span_id: span for span in spans}
    assert len(by_id) == len(spans)
    assert all(span.parent_span_id in by_id or span.name == "session" for span in spans)
    (send,) = (span for span in spans if span.name == "execute_tool mail.send")
    assert by_id[send.parent_span_id].name == "run"
    assert (send.status.message, send.start_time_unix_nano < send.end_time_unix_nano) == ("unknown", True)
    assert sum(span.name == "chat scripted" for span in spans) == 8
    assert sum(len(span.links) for span in spans) == 1
    assert "gold" not in str(spans)


def test_a_collector_that_refuses_fails_the_export(collector):
    ran = audit("export", FIXTURES, "--endpoint", f"{collector[0]}/wrong")
    assert ran.status == 1
    assert "Check that --endpoint" in ran.err
