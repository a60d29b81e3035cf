"""What a model or a snippet wrote stays text, and reaches neither a token nor the network."""

import base64
import contextlib
import socket

import pytest
from service.page.browsing import PHONE, button, expect, fits, region, status
from service.serving import ALICE, CLIENT

DOT = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


@contextlib.contextmanager
def never_reached(browser):
    """Gives the address of a canary on loopback, to which nothing may connect during the block."""
    with socket.create_server(("127.0.0.1", 0), backlog=64) as canary:
        yield (out := f"http://127.0.0.1:{canary.getsockname()[1]}/")
        canary.settimeout(0.2)
        with pytest.raises(TimeoutError):
            canary.accept()
        # The canary does hear a connection from this browser.
        with browser.new_page() as page:
            page.set_content(f'<img src="{out}">', wait_until="commit")
            canary.settimeout(30)
            canary.accept()[0].close()


def test_what_a_snippet_writes_stays_text_even_on_a_narrow_screen(visit, served):
    markup = "<img src=x onerror=alert(1)>"
    task = served.run(f"print('{markup}', 'w' * 300)\ncaps.shop.refund('a\u202eb')", labels={"note": markup})
    page = visit(served, CLIENT, task=task, width=PHONE)
    expect(page.locator(".stdout")).to_contain_text(markup)
    expect(page.locator(".marked")).to_contain_text("a\\u{202e}b")
    assert page.locator("main img, nav img").count() == 0
    assert fits(page)


def test_a_double_click_answers_one_request_whose_large_numbers_are_exact(visit, served):
    task = served.run("caps.shop.refund('1'); caps.shop.pay(2**53 + 1)", policy={"ask": ["shop.pay"]})
    page = visit(served, ALICE, task=task)
    button(page, "Approve").click()
    request = region(page, "Approval of shop.pay")
    expect(request).to_contain_text(f"cents = {2**53 + 1}")
    request.get_by_role("button", name="Approve").dispatch_event("click", {"detail": 2})
    request.get_by_role("button", name="Refuse").click()
    expect(status(page)).to_have_text("failed")


def test_a_preview_reaches_neither_the_token_nor_the_network(browser, visit, served):
    with never_reached(browser) as out:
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
            button(page, name).click()
            expect(page.get_by_title(f"Preview of {name}")).to_be_visible()
            expect(frame.get_by_role("img")).to_have_js_property("naturalWidth", width)


def test_a_models_markdown_loads_nothing_and_runs_nothing(browser, visit, served):
    with never_reached(browser) as out:
        answer = (
            f"\n\n## Sales &amp; *more*\n\n![chart]({out}a.png) [here]({out}b) <{out}c> "
            "[x](javascript:alert(1))\n\n"
            f"<img src={out}d onerror=alert(1)><script>alert(1)</script>\n\n"
            f"| a | b |\n|---|--:|\n| `<b>` | 2 |\n\n3. three\n\n{'*' * 1000}deep{'*' * 1000} a\u202eb"
        )
        page = visit(served, CLIENT, task=served.run(task=f"Answer.\nprint({answer!r})"))
        shown = region(page, "Result").locator(".markdown")
        expect(shown.get_by_role("heading")).to_have_text("Sales & more")
        expect(shown.get_by_role("cell")).to_have_text(["<b>", "2"])
        for text in (f"here ({out}b)", f"<img src={out}d", "deep a\\u{202e}b"):
            expect(shown).to_contain_text(text)
        shown.get_by_text(f"{out}b").click()
        names = shown.evaluate("e => [...e.querySelectorAll('*')].flatMap(each => each.getAttributeNames())")
        assert set(names) == {"class", "start", "tabindex"}


def test_signing_out_leaves_nothing_in_the_tab(visit, served):
    served.run("'a private task'")
    page = visit(served, CLIENT)
    page.get_by_label("Snippet or task").fill("a private draft")
    expect(page.locator("#list")).to_contain_text("a private task")
    button(page, "Tokens").click()
    with page.expect_navigation():
        button(page, "Sign out").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    assert "private" not in page.content() and page.evaluate("sessionStorage.length") == 0
