"""Starting tasks, and reading what they give."""

import pytest
from drawn import png
from service.page.browsing import activity, button, expect, press_run, region, sign_in, start, status, tab_to
from service.serving import ALICE, CLIENT, Served, until

REPORT = """Update the weekly report.
orders = [caps.shop.order(item) for item in ("tea", "jam")]
print("placed", len(orders), "orders")
caps.shop.wait("report")
text = caps.fs.read("reports/week.md").replace("Orders: 0", "Orders: 2")
caps.fs.write("reports/week.md", text)
print("saved")"""


def test_by_mouse_submit_watch_refresh_and_approve_with_the_line_and_diff_in_view(visit, served):
    (report := served.root / "reports/week.md").parent.mkdir()
    report.write_text("# This week\n\nOrders: 0\nRefunds: 0\n")
    page = visit(served, CLIENT, ALICE)
    start(page, REPORT, "Task for the model")
    for _ in range(2):
        page.reload()
        for text in ("Let me work that out.", "orders = [caps", "placed 2 orders", 'shop.wait name="report"'):
            expect(activity(page)).to_contain_text(text)
        expect(status(page)).to_have_text("running")
    served.gate("report").set()
    request = region(page, "Approval of fs.write")
    expect(request.locator(".marked")).to_have_text('caps.fs.write("reports/week.md", text)')
    for part in (".marked", ".removed", ".added", "button.primary"):
        expect(request.locator(part)).to_be_in_viewport()
    expect(request.locator(".added")).to_have_text("+Orders: 2")
    assert "Orders: 0" in report.read_text()
    button(request, "Approve").click()
    expect(region(page, "Result")).to_contain_text("I saw: placed 2 orders")
    expect(activity(page).locator(".stdout").last).to_contain_text("saved")  # Fetched apart from the result.
    assert "".join(activity(page).locator(".stdout").all_text_contents()) == "placed 2 orders\nsaved\n"
    assert "Orders: 2" in report.read_text() and served.effects.count("order tea") == 1
    expect(region(page, "Result")).to_be_in_viewport()
    page.get_by_role("link", name="Audit report").click()
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("alice")


def test_by_keyboard_sign_in_submit_refuse_and_browse(visit, served):
    page = visit(served)
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("not a token")
    page.keyboard.press("Control+A")
    sign_in(page, CLIENT)
    expect(page.get_by_label("Snippet or task")).to_be_focused()
    for key in ("Shift+Tab", "ArrowRight", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("caps.shop.refund('by keyboard')")
    page.keyboard.press("Control+Enter")
    expect(region(page, "Approval of shop.refund")).to_contain_text("needs an approver's")
    tab_to(page, "Reason")
    page.keyboard.type("not today")
    tab_to(page, "Refuse")
    page.keyboard.press("Enter")
    sign_in(page, ALICE)
    expect(page.get_by_role("button", name="Refuse")).to_be_focused()
    page.keyboard.press("Space")
    expect(region(page, "Result")).to_contain_text("alice refused: not today")
    assert "refund by keyboard" not in served.effects
    tab_to(page, "Audit report")
    page.keyboard.press("Enter")
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("not today")


def test_a_session_keeps_variables_and_a_task_can_be_cancelled(visit, served):
    page = visit(served, CLIENT)
    page.get_by_label("Session").select_option("new")
    for code, shown in [("n = 2**70; print('set')", "without a value"), ("n", str(2**70))]:
        start(page, code)
        expect(region(page, "Result")).to_contain_text(shown)
    start(page, "while n: pass")
    expect(status(page)).to_have_text("running")
    button(page, "Cancel task").click()
    expect(status(page)).to_have_text("cancelled")
    page.get_by_label("Show").select_option("cancelled")
    expect(page.locator("#list .summary")).to_have_text(["while n: pass"])


def test_a_failed_snippet_is_edited_and_run_again_and_a_reload_keeps_the_form(visit, served):
    session_id = served.session()
    served.run("price = 21", session_id=session_id)
    page = visit(served, CLIENT, task=served.run("prize * 2", session_id=session_id))
    button(page, "Edit and run again").click()
    expect(text := page.get_by_label("Snippet or task")).to_have_value("prize * 2")
    text.fill("price * 2")
    page.get_by_label("Show").select_option("failed")
    page.reload()
    expect(text).to_have_value("price * 2")
    expect(page.get_by_label("Show")).to_have_value("failed")
    press_run(page)
    expect(region(page, "Result").locator("pre")).to_have_text("42")


def test_older_starts_at_the_top_and_keeps_the_focus_in_the_list(visit, tmp_path):
    with Served(tmp_path) as server:
        server.wait([server.submit(f"{n}") for n in range(50)][-1])
        page = visit(server, CLIENT)
        button(page, "Older").press("Enter")
        expect(first := page.locator("#list a").first).to_be_focused()
        expect(first.locator(".summary")).to_have_text("19")
        assert page.locator("#list").evaluate("e => [e.scrollTop, e.scrollHeight > e.clientHeight]") == [
            0,
            True,
        ]
        expect(button(page, "Older")).to_be_hidden()


def attach(page, **files):
    chosen = [{"name": f"{name}.csv", "mimeType": "text/csv", "buffer": data} for name, data in files.items()]
    page.get_by_label("Attach files").set_input_files(chosen)


def test_files_are_uploaded_with_a_progress_bar_and_downloaded(visit, served):
    page, data = visit(served, CLIENT), b"n\n" + b"1\n" * 200_000
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 300_000}
    network.send("Network.emulateNetworkConditions", slow)
    attach(page, Köln=data, unwanted=b"x")
    bar = page.get_by_role("progressbar", name="Upload of Köln.csv")
    until(lambda: 0 < bar.evaluate("e => e.position") < 1)
    button(page, "Remove unwanted.csv").click()
    task = start(page, "[path] = uploads\ncaps.fs.write('sum.txt', str(caps.fs.read(path).count('1')))")
    expect(status(page)).to_have_text("done")
    [uploaded] = served.root.glob(f"uploads/**/{task['task_id']}/*")
    assert (uploaded.name, uploaded.read_bytes()) == ("Köln.csv", data)
    page.get_by_role("link", name="Files").click()
    with page.expect_download() as download:
        button(page, "Download sum.txt").click()
    assert (download.value.suggested_filename, download.value.path().read_text()) == ("sum.txt", "200000")


def test_a_file_that_was_not_uploaded_keeps_its_task_from_running_without_it(visit, served):
    page = visit(served, CLIENT)
    page.route("**/api/uploads?*", lambda route: route.abort(), times=1)
    attach(page, lost=b"x")
    page.get_by_label("Snippet or task").fill("Sum it.")
    button(page, "Run").click()
    expect(page.get_by_role("alert").last).to_contain_text("lost.csv was not uploaded")
    expect(page.get_by_label("Snippet or task")).to_have_value("Sum it.")
    attach(page, lost=b"x")
    task = press_run(page)
    until(lambda: list(served.root.glob(f"uploads/**/{task['task_id']}/lost.csv")))


def test_a_picture_appears_while_its_task_runs(visit, served):
    page = visit(served, CLIENT)
    start(page, f"display({png()!r})\ncaps.shop.wait('drawn')")
    expect(activity(page).get_by_role("img")).to_have_js_property("naturalWidth", 1)
    expect(status(page)).to_have_text("running")
    served.gate("drawn").set()
    expect(status(page)).to_have_text("done")
    page.reload()
    expect(activity(page).get_by_role("img")).to_have_js_property("naturalWidth", 1)


def test_a_data_frame_is_a_table(visit, tmp_path):
    pytest.importorskip("pandas")
    with Served(tmp_path, runtime={"imports": ["pandas"]}) as server:
        code = "import pandas\nfor n in range(600): print('a long row', n)\n"
        task = server.run(code + "pandas.DataFrame({'city': '<b>Köln</b>', 'n': range(150)})")
        result = region(visit(server, CLIENT, task=task), "Result")
        expect(result.get_by_role("row").nth(2).locator("> *")).to_have_text(["1", "<b>Köln</b>", "1"])
        expect(result).to_contain_text("the first 100 of 150 rows and 2 columns")


def test_a_hidden_tab_gives_up_its_connection_and_catches_up_later(visit, served):
    def hide(hidden):
        page.evaluate(
            "value => Object.defineProperty(document, 'hidden', {value, configurable: true})", hidden
        )
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    task = served.run("caps.shop.refund('unwatched')\nprint('meanwhile')")
    page = visit(served, CLIENT, task=task)
    until(lambda: task["task_id"] in served.service.feeds.watched())
    hide(True)
    until(lambda: task["task_id"] not in served.service.feeds.watched())
    served.decide(task)
    hide(False)
    expect(activity(page).locator(".stdout")).to_have_text("meanwhile")
