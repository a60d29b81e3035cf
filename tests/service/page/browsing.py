"""What a person does in the page, and the parts that they look at."""

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
expect.set_options(timeout=30_000)

PHONE = 390


def sign_in(page, token):
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
    page.keyboard.insert_text(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()


def start(page, text, kind="Python snippet"):
    """Run it from the form, and give the id of its task."""
    page.get_by_role("link", name="New task").click()
    if kind:
        page.get_by_label(kind).check()
    page.get_by_label("Snippet or task").fill(text)
    return press_run(page)


def press_run(page):
    button(page, "Run").click()
    page.wait_for_url("**/#/tasks/*")
    return {"task_id": page.url.rpartition("/")[2]}


def tab_to(page, name):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("(e => e.ariaLabel ?? e.innerText)(document.activeElement)") == name:
            return
    pytest.fail(f"Tab never reaches {name}")


def after_a_refresh(page):
    """Wait until the page has asked for its list twice more, and so has drawn the first answer."""
    for _ in range(2):
        with page.expect_response("**/api/tasks?limit=*"):
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name)


def activity(page):
    return page.get_by_role("list", name="Activity")


def status(page):
    return page.locator("#status")


def fits(page):
    return page.evaluate(
        "[document.body, document.querySelector('main')].every(e => e.scrollWidth <= e.clientWidth)"
    )
