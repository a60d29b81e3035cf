import base64

import pytest
from service.serving import Served

from coderuntime import Hook
from coderuntime.service import tickets, views
from coderuntime.service.downloads import disposition
from coderuntime.service.refusals import Refusal

LARGE = b"0123456789" * 500_000
WRITE_LARGE = "with open({!r}, 'wb') as file: file.write(b'0123456789' * 500_000)"


def view(server, task, path):
    response = server.client.post(f"/api/tasks/{task['task_id']}/views", json={"path": path})
    return server.client.get(response.json()["url"]) if response.is_success else response


def download(server, task, path):
    return server.client.get(f"/api/tasks/{task['task_id']}/file", params={"path": path})


@pytest.mark.parametrize("fixture", ["served", "staging"])
def test_a_preview_shows_the_file_as_its_task_left_it(request, new_database, fixture):
    server = request.getfixturevalue(fixture)
    task = server.run(
        "caps.fs.write('draft.html', '<p>one'); caps.fs.write('draft.html', ' twö', append=True)\n"
        "caps.fs.edit('draft.html', 'one', '1'); caps.fs.move('draft.html', 'page.html')\n"
        "caps.fs.write('dot.PNG', b'\\x89PNG\\xff'); caps.fs.write('notes.bin', 'x')"
    )
    (server.root / "page.html").write_text("someone else's")
    files = server.client.get(f"/api/tasks/{task['task_id']}/files").json()["files"]
    listed = {each["path"]: each["previewable"] for each in files}
    assert listed == {"dot.PNG": True, "notes.bin": False, "page.html": True}
    page = view(server, task, "page.html")
    assert page.text == "<p>1 twö"
    assert page.headers["Content-Security-Policy"].startswith("sandbox; default-src 'none';")
    assert base64.b64encode(b"\x89PNG\xff").decode() in view(server, task, "dot.PNG").text


def test_a_preview_gives_no_file_that_the_task_did_not_write(served):
    canary = served.root.parent / "canary.html"
    for path in (canary, served.root / "read.html"):
        path.write_text("canary")
    session_id = served.session()
    served.run("caps.fs.write('earlier.html', 'canary')", session_id=session_id)
    task = served.run("caps.fs.read('read.html'); caps.fs.write('mine.html', 'x')", session_id=session_id)
    served.run("caps.fs.write('later.html', 'canary')", session_id=session_id)
    for path in ("read.html", "earlier.html", "later.html", "../canary.html", str(canary), "mine.html\0"):
        assert view(served, task, path).status_code == download(served, task, path).status_code == 404
    assert view(served, task, "mine.html").text == "x"


def test_appending_to_a_file_that_the_task_may_not_read_does_not_show_it(served):
    (served.root / "private").mkdir()
    (served.root / "private/pay.html").write_text("canary")
    task = served.run("for tail in ('', '1', '2', ''): caps.fs.write('private/pay.html', tail, append=True)")
    assert (served.root / "private/pay.html").read_text() == "canary12"
    for refused in (view(served, task, "private/pay.html"), download(served, task, "private/pay.html")):
        assert refused.status_code == 409 and "allowed to read" in refused.text
    task = served.run("caps.fs.write('private/pay.html', 'mine'); open('private/pay.html', 'a').write('!')")
    assert download(served, task, "private/pay.html").text == "mine!"


def test_an_edited_file_is_shown_from_disk_only_while_it_is_unchanged(served):
    path, canary = served.root / "old.html", served.root.parent / "target.html"
    path.write_text("old words")
    canary.write_text("canary")
    task = served.run("caps.fs.edit('old.html', 'old', 'new')")
    assert view(served, task, "old.html").text == "new words"
    path.write_text("canary")
    assert view(served, task, "old.html").status_code == 409
    path.unlink()
    path.symlink_to(canary)
    assert view(served, task, "old.html").status_code == 409


def test_a_ticket_needs_no_token_opens_nothing_else_and_expires(served, monkeypatch):
    task = served.run("'in the report'")
    ask = f"/api/tasks/{task['task_id']}/views"
    url = served.client.post(ask, json={}).json()["url"]
    report = served.client.get(url, headers={"Authorization": ""})
    assert (
        "in the report" in report.text
        and "sandbox allow-scripts;" in report.headers["Content-Security-Policy"]
    )
    assert "in the report" in served.client.get(f"/api/tasks/{task['task_id']}/report").text
    ticket = {"Authorization": f"Bearer {url.rpartition('/')[2]}"}
    assert served.client.get("/api/tasks", headers=ticket).status_code == 401
    monkeypatch.setattr(tickets, "_SECONDS", -1)
    assert served.client.get(served.client.post(ask, json={}).json()["url"]).status_code == 404


def test_a_file_is_downloaded_as_an_attachment_with_or_without_the_token(served):
    task = served.run("caps.fs.write('a/Größe 1.html', '<script>'); caps.fs.write('empty', '')")
    body = {"path": "a/Größe 1.html", "download": True}
    url = served.client.post(f"/api/tasks/{task['task_id']}/views", json=body).json()["url"]
    for got in (download(served, task, body["path"]), served.client.get(url, headers={"Authorization": ""})):
        assert (got.content, got.headers["Content-Type"]) == (b"<script>", "application/octet-stream")
        assert got.headers["Content-Disposition"].startswith("attachment;")
        assert got.headers["Content-Disposition"].endswith("UTF-8''Gr%C3%B6%C3%9Fe%201.html")
        assert got.headers["X-Content-Type-Options"] == "nosniff"
    assert download(served, task, "empty").raise_for_status().content == b""


def test_a_name_can_neither_end_its_header_nor_hide_its_ending():
    found = disposition('d/a"\r\nX: \\\u202egpj.exe')
    assert found == "attachment; filename=\"a___X_ __gpj.exe\"; filename*=UTF-8''a___X%3A%20__gpj.exe"


def test_a_large_staged_file_is_downloaded_until_it_is_discarded(staging):
    task = staging.run(WRITE_LARGE.format("large.bin") + "\ncaps.fs.write('small.txt', 'é', 'latin-1')")
    files = staging.client.get(f"/api/tasks/{task['task_id']}/files").json()["files"]
    assert [each["staged"] for each in files] == [True, True] and not (staging.root / "large.bin").exists()
    assert download(staging, task, "large.bin").content == LARGE
    staging.client.post(f"/api/sessions/{task['session_id']}/discard").raise_for_status()
    assert "was discarded" in download(staging, task, "large.bin").json()["detail"]
    assert download(staging, task, "small.txt").content == b"\xe9"


def test_a_file_that_changes_during_its_download_gives_none_of_the_new_bytes(served):
    task = served.run(WRITE_LARGE.format("changing.bin"))
    assert download(served, task, "changing.bin").content == LARGE
    blocks = (
        views.files_of(served.service, served.service.store.task(task["task_id"]))
        .content("changing.bin")
        .blocks()
    )
    assert LARGE.startswith(next(blocks))
    with (served.root / "changing.bin").open("r+b") as file:
        file.seek(3 << 19)
        file.write(b"canary")
    with pytest.raises(Refusal, match="changed"):
        next(blocks)
    assert "has changed" in download(served, task, "changing.bin").json()["detail"]


def test_under_hooks_a_task_gets_only_what_it_wrote_itself(tmp_path):
    hook = Hook(after=lambda call, result: result and "[withheld]")
    with Served(tmp_path, model=False, runtime={"hooks": [hook]}) as server:
        (server.root / "old.txt").write_text("canary")
        task = server.run("caps.fs.write('old.txt', '!', append=True); caps.fs.write('new.txt', 'mine')")
        assert "hooks" in download(server, task, "old.txt").json()["detail"]
        assert download(server, task, "new.txt").text == "mine"
