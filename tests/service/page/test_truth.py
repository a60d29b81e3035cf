"""With a client in one browser and an approver in another, the page says what really happened."""

import contextlib

import pytest
from agent.model_server import ModelServer, Raw, python, sse
from drawn import png
from service.page.browsing import (
    activity,
    after_a_refresh,
    button,
    expect,
    region,
    sign_in,
    start,
    status,
)
from service.serving import ALICE, CLIENT, Process, until


def write(name):
    return f"caps.fs.write({name!r}, 'in {name}\\n')"


@contextlib.contextmanager
def held(page, route):
    """What the page sends to `route` reaches the server only after the block, as on a slow network."""
    waiting = []
    page.route(route, lambda request: waiting.append(request), times=1)
    yield
    until(lambda: page.wait_for_timeout(1) or waiting)
    waiting[0].continue_()


def restarted(server, folder, *flags, **options):
    server.__exit__()
    return Process(folder, *flags, "--port", server.url.rpartition(":")[2], **options)


@pytest.mark.parametrize("verb", ["Discard", "Apply changes"])
def test_a_review_covers_only_the_changes_that_were_shown(visit, staging, verb):
    first, second = (f"{verb[0]}-{name}.txt" for name in "ab")
    client = visit(staging, CLIENT)
    client.get_by_label("Session").select_option("new")
    approver = visit(staging, ALICE, task=start(client, write(first)))
    changes = region(approver, "Staged changes")
    expect(changes).to_contain_text(f"+in {first}")
    start(client, write(second))
    expect(changes).to_contain_text("no longer those above")
    expect(changes).not_to_contain_text(second)
    with approver.expect_response(lambda response: response.request.method == "POST") as answered:
        button(changes, verb).click()
    assert answered.value.status == 409
    expect(changes).to_contain_text(f"+in {second}")
    after_a_refresh(approver)
    expect(changes.get_by_role("alert")).to_contain_text("not the changes that were reviewed")
    assert not (staging.root / first).exists()
    button(changes, verb).click()
    expect(region(client, "Staged changes")).to_contain_text("by alice")
    assert [(staging.root / name).exists() for name in (first, second)] == [verb != "Discard"] * 2


def test_each_task_of_a_session_keeps_its_own_outcome_and_diff(visit, staging):
    session_id, approver, tasks = staging.session(), visit(staging, ALICE), []
    for name, verb in [("dropped.txt", "Discard"), ("kept.txt", "Apply changes")]:
        tasks.append(staging.run(write(name), session_id=session_id))
        approver.locator(f"#list a[href$='{tasks[-1]['task_id']}']").click()
        button(approver, verb).click()
        expect(region(approver, "Staged changes")).to_contain_text("by alice")
    changes = region(visit(staging, CLIENT, task=tasks[0]), "Staged changes")
    expect(changes).to_contain_text("Changes to 1 file were discarded by alice.")
    expect(changes.locator(".added")).to_have_text(["+in dropped.txt"])


def test_needs_approval_lists_staged_changes(visit, staging):
    staging.run(write("listed.txt"))
    staging.run("'nothing staged'")
    page = visit(staging, CLIENT)
    expect(page.locator("#list")).to_contain_text("nothing staged")
    page.get_by_label("Show").select_option(label="Needs approval")
    expect(page.locator("#list")).not_to_contain_text("nothing staged")
    expect(page.locator("#list a", has_text="listed.txt")).to_contain_text("to review")


def test_a_watcher_sees_what_an_approver_does_with_the_changes(visit, staging):
    client = visit(staging, CLIENT)
    task = start(client, write("watched.txt"))
    expect(region(client, "Staged changes")).to_contain_text("Nothing in the workspace has changed yet")
    button(visit(staging, ALICE, task=task), "Apply changes").click()
    expect(region(client, "Staged changes")).to_contain_text("applied by alice")
    expect(region(client, "Staged changes").get_by_role("button")).to_have_count(0)


def test_the_refusal_to_apply_over_a_changed_file_stays(visit, staging):
    approver = visit(staging, ALICE, task=staging.run(write("raced.txt")))
    (staging.root / "raced.txt").write_text("someone else's")
    button(approver, "Apply changes").click()
    expect(approver.get_by_role("alert")).to_contain_text("raced.txt")
    after_a_refresh(approver)
    expect(approver.get_by_role("alert")).to_contain_text("raced.txt")
    assert (staging.root / "raced.txt").read_text() == "someone else's"


def test_the_refusal_of_an_answer_that_came_second_stays(visit, served):
    task = served.run("caps.shop.refund('twice')")
    slow, quick = (visit(served, ALICE, task=task) for _ in range(2))
    with held(slow, "**/api/approvals"):
        button(slow, "Refuse").click()
        button(quick, "Approve").click()
        expect(status(quick)).to_have_text("done")
    card = region(slow, "Approval of shop.refund")
    expect(card).to_contain_text("Approved by alice")
    expect(card.get_by_role("alert")).to_be_visible()
    after_a_refresh(slow)
    expect(card.get_by_role("alert")).to_contain_text("no approval")


def test_a_reason_stays_while_other_requests_are_answered(visit, served):
    task = served.run("caps.fs.write.map([(f'reports/{n}.txt', n) for n in 'abc'])")
    page, other = (visit(served, ALICE, task=task) for _ in range(2))
    cards = region(page, "Approval of fs.write")
    (reason := cards.nth(2).get_by_label("Reason")).fill("not this")
    button(cards.nth(0), "Approve").click()
    expect(cards.nth(0)).to_contain_text("Approved by alice")
    reason.press("End")
    button(region(other, "Approval of fs.write").nth(1), "Approve").click()
    expect(cards.nth(1)).to_contain_text("Approved by alice")
    page.keyboard.type(" one")
    expect(reason).to_have_value("not this one")
    button(cards.nth(2), "Refuse").click()
    expect(region(page, "Result")).to_contain_text("not this one")


def test_a_step_outlasts_a_long_stream_of_reasoning(visit, tmp_path):
    def thought(text):
        return {"choices": [{"index": 0, "delta": {"reasoning_content": text}}]}

    thoughts = Raw(sse(thought(f"t{n} ") for n in range(2100)), drip=b": more\n\n")
    with (
        ModelServer([python("print('first', 'step')"), thoughts]) as model,
        Process(tmp_path, "--base-url", model.url, "--model", "scripted") as server,
    ):
        page = visit(server, CLIENT)
        start(page, "Think.", "Task for the model")
        for _ in range(2):
            expect(activity(page)).to_contain_text("t2099")
            expect(activity(page).locator(".code")).to_have_text("print('first', 'step')")
            expect(activity(page).locator(".stdout")).to_have_text("first step")
            page.reload()


def test_every_line_of_much_output_is_shown_and_a_reader_keeps_their_place(visit, served):
    page = visit(served, CLIENT)
    start(page, "for n in range(5000):\n    print('row', n)\n    if n == 999: caps.shop.wait('rows')")
    output = activity(page).locator(".stdout")
    expect(output).to_contain_text("row 999")
    output.evaluate(
        "e => { e.scrollTop = 100; getSelection().setBaseAndExtent(e.firstChild, 0, e.firstChild, 5) }"
    )
    served.gate("rows").set()
    expect(status(page)).to_have_text("done")
    expect(output.last).to_contain_text("row 4999")
    assert output.first.evaluate("e => [e.scrollTop, String(getSelection())]") == [100, "row 0"]
    assert "".join(output.all_text_contents()).splitlines() == [f"row {n}" for n in range(5000)]


@pytest.mark.parametrize(
    ("value", "shown"),
    [("(1, {2})", "(1, {2})"), ("import datetime; datetime.date(2024, 2, 1)", "datetime.date(2024, 2, 1)")],
)
def test_a_value_is_as_python_shows_it_after_much_output(visit, served, value, shown):
    page = visit(served, CLIENT, task=served.run(f"for n in range(600): print('a long row', n)\n{value}"))
    expect(region(page, "Result").locator("pre")).to_have_text(shown)


def test_a_task_is_followed_across_a_restart_that_changes_the_clients_token(visit, tmp_path):
    flags, env = ["--root", "files", "--ask", "fs.write"], {"CODERUNTIME_APPROVERS": f"alice={ALICE}"}
    (tmp_path / "files").mkdir()
    with Process(tmp_path, *flags, env=env) as first:
        token = first.client.headers["Authorization"].split()[1]
        task = first.run(f"{write('a.txt')}\nprint('after', 'all')")
        client, both = visit(first, token, task=task), visit(first, token, ALICE, task=task)
        both.get_by_label("Reason").fill("still fine")
        with restarted(first, tmp_path, *flags, env=env) as second:
            expect(client.get_by_role("dialog")).to_contain_text("no longer takes this tab's client token")
            sign_in(client, second.client.headers["Authorization"].split()[1])
            button(both, "Approve").click()
            for page in (client, both):
                expect(activity(page)).to_contain_text("Approved by alice: still fine")
                expect(activity(page).locator(".stdout")).to_have_text("after all")
                expect(status(page)).to_have_text("done")


def test_calls_from_before_a_crash_are_shown(visit, tmp_path):
    flags = ["--root", "files", "--allow", "fs.read", "--ask", "fs.write"]
    (tmp_path / "files").mkdir()
    code = f"import time\n{write('a.txt')}\nprint('asleep')\ntime.sleep(2)\ncaps.fs.read('a.txt')"
    with Process(tmp_path, *flags) as first:
        first.decide(task := first.run(code))
        until(lambda: "asleep" in first.get(task["task_id"])["stream_preview"])
        with restarted(first, tmp_path, *flags) as second:
            assert second.wait(task["task_id"])["status"] == "done"
            page = visit(second, CLIENT, task=task)
            expect(activity(page).locator(".call b")).to_have_text(["fs.write", "fs.read"])


def test_a_call_says_who_approved_it_and_why(visit, served):
    client = visit(served, CLIENT)
    approver = visit(served, ALICE, task=start(client, "caps.shop.refund('torn')"))
    approver.get_by_label("Reason").fill("it came torn")
    button(approver, "Approve").click()
    for _ in range(2):
        expect(activity(client).locator(".call")).to_contain_text("Approved by alice: it came torn")
        client.reload()


def preview(page, name):
    button(page, name).click()
    return page.get_by_title(f"Preview of {name}").content_frame


def files_tab(visit, server, files):
    page = visit(server, CLIENT, task=server.run(f"for pair in {files!r}.items(): caps.fs.write(*pair)"))
    page.get_by_role("link", name="Files").click()
    return page


def test_a_previewed_page_is_as_written(visit, served):
    html = '<link rel=stylesheet href="s.css"><img alt=dot src="dot.png"><p>Write href="x" there.'
    files = {"site/p.html": html, "site/s.css": "p { color: rgb(0, 128, 0) }", "site/dot.png": png()}
    frame = preview(files_tab(visit, served, files), "site/p.html")
    expect(frame.get_by_text('Write href="x" there.')).to_have_css("color", "rgb(0, 128, 0)")
    expect(frame.get_by_alt_text("dot")).to_have_js_property("naturalWidth", 1)


def test_other_files_are_shown_marked_and_fitted(visit, staging):
    files = {
        "latin.html": "<meta charset=iso-8859-1><h1>Salés</h1>".encode("latin-1"),
        "sales.csv": "city,n\nKöln,3\n",
        "tall.svg": '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 100 400"><circle r="90"/></svg>',
    }
    page = files_tab(visit, staging, files)
    expect(preview(page, "latin.html").get_by_role("heading")).to_have_text("Salés")
    expect(preview(page, "sales.csv").get_by_role("cell", name="Köln")).to_be_visible()
    expect(preview(page, "tall.svg").get_by_role("img")).to_be_in_viewport(ratio=0.99)
    marks = page.get_by_role("list", name="Files").locator(".pill")
    expect(marks).to_have_text(["to review"] * 3)
    button(visit(staging, ALICE, task={"task_id": page.url.split("/")[-2]}), "Discard").click()
    expect(marks).to_have_text(["discarded"] * 3)


def test_a_task_behind_a_paused_one_says_so(visit, served):
    session_id = served.session()
    served.run("caps.shop.refund('ahead')", session_id=session_id)
    page = visit(served, CLIENT, task={"task_id": served.submit("1", session_id=session_id)})
    expect(page.get_by_role("main")).to_contain_text("earlier task of its session, which needs approval")
    page.get_by_role("link", name="an earlier task").click()
    expect(region(page, "Approval of shop.refund")).to_be_visible()


def test_a_progress_line_is_written_over_and_a_move_names_its_source_once(visit, served):
    code = "for n in (1, 50, 100): print(f'\\r{n}%', end='')\nprint('\\n\\x1b[32mfine\\x1b[0m')\n"
    code += f"{write('from.txt')}\ncaps.fs.move('from.txt', 'reports/to.txt')"
    page = visit(served, CLIENT, task=served.run(code))
    expect(activity(page).locator(".stdout")).to_have_js_property("textContent", "100%\nfine\n")
    for place in (activity(page).locator(".call code").last, page.locator(".asks h2")):
        assert place.inner_text().count("from.txt") == 1


def test_a_lost_connection_is_told_only_while_it_lasts(visit, served):
    page = visit(served, CLIENT)
    page.get_by_label("Snippet or task").fill("1")
    page.context.set_offline(True)
    button(page, "Run").click()
    expect(page.get_by_role("alert")).to_contain_text("The server did not answer")
    expect(page.get_by_text("No connection")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_text("No connection")).to_be_hidden()
    expect(page.get_by_label("Snippet or task")).to_have_value("1")


def test_the_page_follows_a_task_until_its_reader_scrolls_back(visit, served):
    page = visit(served, CLIENT)
    page.set_viewport_size({"width": 1280, "height": 400})
    start(page, "print('line\\n' * 40)\ncaps.shop.wait('scrolled')\ncaps.shop.refund('below')")
    expect(activity(page).locator(".stdout")).to_contain_text("line")
    main = page.get_by_role("main")
    until(lambda: main.evaluate("e => e.scrollTop") > 200)
    main.evaluate("e => e.scrollTo(0, 0)")
    served.gate("scrolled").set()
    expect(region(page, "Approval of shop.refund")).to_be_visible()
    after_a_refresh(page)
    assert main.evaluate("e => e.scrollTop") == 0
