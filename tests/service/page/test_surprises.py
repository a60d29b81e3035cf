"""An approver decides on what they saw: nothing takes its place under the pointer, and no part is hidden."""

import pytest
from service.page.browsing import activity, after_a_refresh, button, expect, region, status
from service.serving import ALICE, Served, until

CLICK_AT_ONCE = """([target, text]) => new MutationObserver((_, observer) => {
  if (!document.querySelector("main").textContent.includes(text)) return;
  observer.disconnect();
  document.querySelector(target).dispatchEvent(new MouseEvent("click", {detail: 1, bubbles: true}));
  window.clicked = true;
}).observe(document.body, {subtree: true, childList: true, characterData: true})"""


@pytest.fixture
def server(tmp_path):
    with Served(tmp_path, staged=True) as server:
        yield server


def click_as_it_comes(page, target, text, cause):
    """Click `target` as soon as the page shows `text`, as someone would who aimed at what was there."""
    page.evaluate(CLICK_AT_ONCE, [target, text])
    cause()
    until(lambda: page.evaluate("window.clicked && delete window.clicked"))


def test_a_click_does_not_answer_the_request_that_has_just_taken_anothers_place(visit, server):
    task = server.run("caps.shop.refund('seen')\ncaps.shop.refund('unseen')")
    page = visit(server, ALICE, task=task)
    expect(button(page, "Approve")).to_be_enabled()
    click_as_it_comes(page, ".asks .primary", 'item = "unseen"', lambda: server.decide(task))
    after_a_refresh(page)
    assert server.wait(task["task_id"])["status"] == "paused"
    button(page, "Refuse").click()
    expect(status(page)).to_have_text("failed")
    assert server.effects == ["refund seen"]


def test_a_click_misses_a_button_that_has_just_moved_and_selects_no_request_that_just_came(visit, server):
    upper, lower = (
        server.run("caps.shop.refund('a')\ncaps.shop.refund('b')"),
        server.run("caps.shop.refund('c')"),
    )
    page = visit(server, ALICE)
    expect(button(page, "Approve").nth(1)).to_be_enabled()
    click_as_it_comes(page, "li + li .asks .primary", 'item = "b"', lambda: server.decide(upper))
    expect(page.get_by_label("Select all requests")).to_be_enabled()
    click_as_it_comes(page, ".top input", 'item = "d"', lambda: server.run("caps.shop.refund('d')"))
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(0)
    assert server.get(lower["task_id"])["status"] == "paused"


def test_a_click_does_not_apply_the_list_that_has_just_replaced_another(visit, server):
    session_id = server.session()
    page = visit(server, ALICE, task=server.run("caps.fs.write('a.txt', 'seen')", session_id=session_id))
    expect(button(page, "Apply changes")).to_be_enabled()
    server.run("caps.fs.write('b.txt', 'unseen')", session_id=session_id)
    click_as_it_comes(page, ".asks .primary", "+unseen", button(page, "Show the new list").click)
    button(page, "Discard").click()
    expect(region(page, "Staged changes")).to_contain_text("discarded by alice")
    assert not list(server.root.glob("*.txt"))


def test_a_box_that_shows_only_a_part_says_so(visit, server):
    server.run("caps.fs.write('a.txt', 'fine' + '\\n' * 40 + 'the end\\n')\ncaps.fs.write('b.txt', 'short')")
    server.run("caps.shop.refund('tea ' * 3000)")
    page = visit(server, ALICE)
    expect(more := button(page, "There is more below. Show all")).to_have_count(2)
    more.first.click()
    expect(more).to_have_count(1)
    assert page.locator(".diff").first.evaluate("e => e.scrollHeight === e.clientHeight")


def test_names_and_arguments_are_shown_whole_and_in_their_order(visit, server):
    family = "\U0001f469\u200d\U0001f467"
    server.run(r"caps.fs.write('a  b\u200c\u3164\n.txt', '')")
    server.run(f"caps.shop.refund('{family} z\U000e0101')")
    server.run("caps.fs.write('אב', '')\ncaps.fs.move('אב', 'גד')", policy={"ask": ["fs.move"]})
    page = visit(server, ALICE)
    expect(page.locator(".asks summary")).to_have_js_property("innerText", "a  b\\u{200c}\\u{3164}\\u{a}.txt")
    expect(page.locator(".arguments").first).to_have_text(f'item = "{family} z\\u{{e0101}}"')
    for place in ("h2", ".marked"):
        words = region(page, "Approval of fs.move").locator(place)
        source, target = (words.get_by_text(name).last.bounding_box()["x"] for name in ("אב", "גד"))
        assert source < target


def test_a_request_that_expired_says_so(visit, tmp_path):
    with Served(tmp_path, runtime={"approval_seconds": 0.2}) as server:
        page = visit(server, ALICE, task=server.run("caps.shop.refund('late')"))
        expect(activity(page).locator(".call")).to_contain_text("the request expired")
        expect(activity(page)).not_to_contain_text("Refused")


def test_lists_that_can_not_be_refreshed_say_so(visit, server):
    server.run("caps.shop.refund('listed')")
    page = visit(server, ALICE)
    expect(button(page, "Approve")).to_be_visible()
    expect(page.locator("#list a")).to_be_visible()
    page.route("**/api/**", lambda route: route.fulfill(status=502, body="<h1>A proxy's page</h1>"))
    expect(page.get_by_role("alert")).to_have_text(["This may be out of date. The server answered 502."] * 2)
    page.unroute("**/api/**")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_select_all_leaves_out_the_requests_of_a_task_that_left_the_screen(visit, server):
    gone = server.run("caps.shop.refund('gone')")
    server.run("caps.shop.refund('shown')")
    page = visit(server, ALICE)
    expect(cards := region(page, "Approval of shop.refund")).to_have_count(2)
    page.route(f"**/api/tasks/{gone['task_id']}", lambda route: route.fulfill(status=404))
    expect(cards).to_have_count(1)
    page.get_by_label("Select all requests").check()
    expect(region(page, "Selected requests")).to_contain_text("1 selected")
