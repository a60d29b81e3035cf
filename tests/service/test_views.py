import base64

import pytest

from coderuntime.service import tickets


def view(server, task, path):
    response = server.client.post(f"/api/tasks/{task['task_id']}/views", json={"path": path})
    return server.client.get(response.json()["url"]) if response.is_success else response


@pytest.mark.parametrize("fixture", ["served", "staging"])
def test_a_preview_shows_the_file_as_its_task_left_it(request, new_database, fixture):
    server = request.getfixturevalue(fixture)
    task = server.run(
        "caps.fs.write('draft.html', '<p>one'); caps.fs.write('draft.html', ' twö', append=True)\n"
        "caps.fs.edit('draft.html', 'one', '1'); caps.fs.move('draft.html', 'page.html')\n"
        "caps.fs.write('dot.PNG', b'\\x89PNG\\xff'); caps.fs.write('notes.txt', 'x')"
    )
    (server.root / "page.html").write_text("someone else's")
    files = server.client.get(f"/api/tasks/{task['task_id']}/files").json()["files"]
    listed = {each["path"]: each["previewable"] for each in files}
    assert listed == {"dot.PNG": True, "notes.txt": False, "page.html": True}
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
        assert view(served, task, path).status_code == 404
    assert view(served, task, "mine.html").text == "x"


def test_appending_to_a_file_that_the_task_may_not_read_does_not_show_it(served):
    (served.root / "private").mkdir()
    (served.root / "private/pay.html").write_text("canary")
    task = served.run("for tail in ('', '1', '2', ''): caps.fs.write('private/pay.html', tail, append=True)")
    assert (served.root / "private/pay.html").read_text() == "canary12"
    assert view(served, task, "private/pay.html").status_code == 409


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
