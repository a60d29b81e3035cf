"""The page in Chromium. With CODERUNTIME_SCREENSHOTS=DIR, it also saves how each state looks."""

import base64
import os
import shutil
import socket

import pytest
from service.serving import ALICE, CLIENT

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
DOT = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
REPORT = """Update the weekly report.
orders = [caps.shop.order(item) for item in ("tea", "jam")]
print("placed", len(orders), "orders")
caps.shop.wait("report")
text = caps.fs.read("reports/week.md").replace("Orders: 0", "Orders: 2")
caps.fs.write("reports/week.md", text)
print("saved")"""


@pytest.fixture(scope="module")
def new_database():
    return lambda: None


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Open a server's page, and check afterwards that none of its scripts failed."""
    errors, context = (
        [],
        browser.new_context(viewport={"width": 1280, "height": 860}, reduced_motion="reduce"),
    )

    def visit(server, *tokens, task=None):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{server.url}/#/tasks/{task['task_id']}" if task else server.url)
        for token in tokens:
            if token != tokens[0]:
                page.get_by_role("button", name="Tokens").click()
            sign_in(page, token)
        return page

    yield visit
    context.close()
    assert not errors


def sign_in(page, token):
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
    page.keyboard.insert_text(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()


def tab_to(page, name):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("(e => e.ariaLabel ?? e.innerText)(document.activeElement)") == name:
            return
    pytest.fail(f"Tab never reaches {name}")


def status(page):
    return page.locator("#task [role=status]")


def shoot(page, name):
    for scheme in ("dark", "light") if (folder := os.environ.get("CODERUNTIME_SCREENSHOTS")) else ():
        page.emulate_media(color_scheme=scheme)
        page.wait_for_timeout(200)
        page.screenshot(path=f"{folder}/{name}-{scheme}.png")


def test_by_mouse_submit_watch_refresh_and_approve_with_the_line_and_diff_in_view(visit, served):
    (report := served.root / "reports/week.md").parent.mkdir()
    report.write_text("# This week\n\nOrders: 0\nRefunds: 0\n")
    page = visit(served, CLIENT, ALICE)
    page.get_by_label("Snippet or task").fill(REPORT)
    shoot(page, "new")
    page.get_by_role("button", name="Run").click()
    activity = page.get_by_role("list", name="Activity")
    for _ in range(2):
        for text in ("Let me work that out.", "orders = [caps", "placed 2 orders", 'shop.wait name="report"'):
            expect(activity).to_contain_text(text)
        expect(status(page)).to_have_text("running")
        page.reload()
    expect(activity).to_contain_text("shop.wait name")
    served.gate("report").set()
    request = page.get_by_role("region", name="Approval of fs.write")
    expect(request.locator(".marked")).to_have_text('caps.fs.write("reports/week.md", text)')
    for part in (".marked", ".removed", ".added", "button.primary"):
        expect(request.locator(part)).to_be_in_viewport()
    expect(request.locator(".added")).to_have_text("+Orders: 2")
    shoot(page, "approval")
    assert "Orders: 0" in report.read_text()
    request.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("region", name="Result")).to_contain_text("I saw: placed 2 orders\nsaved")
    expect(activity.locator(".stdout")).to_have_text(["placed 2 orders", "saved"])
    assert "Orders: 2" in report.read_text() and served.effects.count("order tea") == 1
    expect(page.get_by_role("region", name="Result")).to_be_in_viewport()
    shoot(page, "done")
    page.get_by_role("link", name="Audit report").click()
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("alice")
    shoot(page, "report")


def test_by_keyboard_sign_in_submit_refuse_and_browse(visit, served):
    page = visit(served)
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("not a token")
    shoot(page, "sign-in")
    page.keyboard.press("Control+A")
    sign_in(page, CLIENT)
    expect(page.get_by_label("Snippet or task")).to_be_focused()
    for key in ("Shift+Tab", "ArrowRight", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("caps.shop.refund('by keyboard')")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("region", name="Approval of shop.refund")).to_contain_text("needs an approver's")
    tab_to(page, "Reason")
    page.keyboard.type("not today")
    tab_to(page, "Refuse")
    page.keyboard.press("Enter")
    sign_in(page, ALICE)
    expect(page.get_by_role("button", name="Refuse")).to_be_focused()
    page.keyboard.press("Space")
    expect(page.get_by_role("region", name="Result")).to_contain_text("alice refused: not today")
    assert "refund by keyboard" not in served.effects
    shoot(page, "failed")
    tab_to(page, "Audit report")
    page.keyboard.press("Enter")
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("not today")


def test_staged_changes_are_reviewed_then_applied_or_discarded(visit, staging):
    kept, dropped = (staging.run(f"caps.fs.write('{name}.txt', '{name}\\n')") for name in ("kept", "dropped"))
    page = visit(staging, ALICE, task=kept)
    expect(page.get_by_role("region", name="Staged changes")).to_contain_text("+kept")
    shoot(page, "review")
    tab_to(page, "Apply changes")
    page.keyboard.press("Enter")
    expect(page.locator("#task")).to_contain_text("applied by alice")
    page.locator(f"nav a[href$='{dropped['task_id']}']").click()
    page.get_by_role("button", name="Discard").click()
    expect(page.locator("#task")).to_contain_text("discarded by alice")
    assert [path.name for path in staging.root.iterdir()] == ["kept.txt"]


def test_a_session_keeps_variables_and_a_task_can_be_cancelled(visit, served):
    page = visit(served, CLIENT)
    page.get_by_label("Python snippet").check()
    page.get_by_label("Session").select_option("new")
    for code, shown in [
        ("n = 2**70; print('set')", "without a value"),
        ("n", str(2**70)),
        ("while n: pass", ""),
    ]:
        page.get_by_role("link", name="New task").click()
        page.get_by_label("Snippet or task").fill(code)
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#task")).to_contain_text(shown)
    expect(status(page)).to_have_text("running")
    page.get_by_role("button", name="Cancel task").click()
    expect(status(page)).to_have_text("cancelled")
    page.get_by_label("Show").select_option("cancelled")
    expect(page.locator("#list .summary")).to_have_text(["while n: pass"])


def test_what_a_snippet_writes_stays_text_even_on_a_narrow_screen(visit, served):
    markup = "<img src=x onerror=alert(1)>"
    task = served.run(f"print('{markup}', 'w' * 300)\ncaps.shop.refund('a\u202eb')", labels={"note": markup})
    page = visit(served, CLIENT, task=task)
    page.set_viewport_size({"width": 390, "height": 860})
    expect(page.locator(".stdout")).to_contain_text(markup)
    expect(page.locator(".marked")).to_contain_text("a\\u{202e}b")
    assert page.locator("main img, nav img").count() == 0
    assert page.evaluate("[document.body, main].every(e => e.scrollWidth <= e.clientWidth)")
    shoot(page, "narrow")


def test_a_double_click_answers_one_request_whose_large_numbers_are_exact(visit, served):
    task = served.run("caps.shop.refund('1'); caps.shop.pay(2**53 + 1)", policy={"ask": ["shop.pay"]})
    page = visit(served, ALICE, task=task)
    page.get_by_role("button", name="Approve").click()
    request = page.get_by_role("region", name="Approval of shop.pay")
    expect(request).to_contain_text(f"cents = {2**53 + 1}")
    request.get_by_role("button", name="Approve").dispatch_event("click", {"detail": 2})
    request.get_by_role("button", name="Refuse").click()
    expect(status(page)).to_have_text("failed")


def test_a_preview_reaches_neither_the_token_nor_the_network(visit, served):
    with socket.create_server(("127.0.0.1", 0), backlog=64) as canary:
        out = f"http://127.0.0.1:{canary.getsockname()[1]}/"
        script = f"<script>document.documentElement.id = 'ran'; fetch('{out}')</script>"
        files = {
            "a.html": f"""<!doctype html><meta http-equiv=refresh content="0; url={out}">
                <LINK rel=preconnect href="{out}"><link rel=stylesheet href={out}>{script}
                <style>@import "{out}"; h1 {{ color: rgb(0, 128, 0); background: url({out}) }}</style>
                <h1>Salés</h1><img src="{out}"><iframe src="{out}"></iframe><object data="{out}"></object>
                <iframe srcdoc="&lt;link rel=preconnect h&#114;ef={out}>"></iframe><video src="{out}"></video>
                <a href="{out}">leave</a><form action="{out}"><button>send</button></form>""",
            "b.svg": f"""<svg xmlns="http://www.w3.org/2000/svg" width="240" height="120">{script}
                <image href="{out}" width="1" height="1"/><circle r="90" fill="teal"/></svg>""",
            "c.gif": DOT,
        }
        task = served.run(f"for pair in {files!r}.items(): caps.fs.write(*pair)")
        page = visit(served, CLIENT, task=task)
        page.get_by_role("link", name="Files").click()
        frame = page.frame_locator("iframe")
        expect(frame.get_by_role("heading", name="Salés")).to_have_css("color", "rgb(0, 128, 0)")
        frame.get_by_text("leave").click()
        frame.get_by_role("button", name="send").click(no_wait_after=True)
        assert frame.locator("html").evaluate("html => [html.id, origin]") == ["", "null"]
        assert CLIENT not in page.frames[1].url + page.frames[1].content()
        for name, width in (("c.gif", 1), ("b.svg", 240)):
            page.get_by_role("button", name=name).click()
            expect(page.get_by_title(f"Preview of {name}")).to_be_visible()
            expect(frame.get_by_role("img")).to_have_js_property("naturalWidth", width)
        shoot(page, "preview")
        canary.settimeout(0.2)
        with pytest.raises(TimeoutError):
            canary.accept()
        # The canary does hear a connection from this browser.
        page.context.new_page().set_content(f'<img src="{out}">', wait_until="commit")
        canary.settimeout(30)
        canary.accept()[0].close()
