"""An approver's and a reviewer's screens."""

import pytest
from service.page.browsing import PHONE, button, expect, fits, region, start, status
from service.serving import ALICE, CLIENT, Served

from coderuntime.service.tokens import Tokens


@pytest.fixture
def server(tmp_path):
    with Served(tmp_path, staged=True) as server:
        yield server


def test_the_first_screen_on_a_phone_is_what_waits_with_a_count(visit, server):
    server.run("caps.shop.refund('first')")
    server.run("'waits for nobody'")
    server.run("caps.fs.write('a.txt', 'staged')")
    phone = visit(server, ALICE, width=PHONE)
    expect(phone).to_have_title("(2) Waiting · coderuntime")
    expect(phone.get_by_role("link", name="New task")).to_be_hidden()
    expect(approve := button(phone, "Approve").first).to_be_in_viewport()
    assert fits(phone)
    place = approve.bounding_box()
    assert place["height"] >= 44
    client = visit(server, CLIENT)
    start(client, "caps.shop.refund('later')")
    expect(phone.get_by_role("link", name="Waiting 3")).to_be_visible()
    expect(region(phone, "Approval of shop.refund")).to_have_count(2)
    assert approve.bounding_box() == place
    button(phone, "Apply changes").click()
    button(phone, "Approve").last.click()
    expect(status(client)).to_have_text("done")
    expect(phone).to_have_title("(1) Waiting · coderuntime")
    assert server.effects == ["refund later"] and (server.root / "a.txt").exists()


def test_several_requests_are_answered_at_once_and_each_is_logged(visit, server):
    many, gone = server.run("caps.shop.refund.map(['a', 'b', 'c'])"), server.run("caps.shop.refund('gone')")
    page = visit(server, ALICE)
    cards = region(page, "Approval of shop.refund")
    expect(cards).to_have_count(4)
    page.get_by_label("Select all requests").check()
    unseen = server.run("caps.shop.refund('came after the choice')")
    expect(cards).to_have_count(5)
    cards.nth(2).get_by_role("checkbox").uncheck()
    cards.nth(1).get_by_label("Reason").fill("its own")
    page.get_by_label("Reason for all").fill("checked")
    page.route("**/api/approvals", lambda route: (server.cancel(gone["task_id"]), route.continue_()), times=1)
    button(page, "Approve 3").click()
    expect(page.locator("#several")).to_contain_text("Approved 2 requests. The server did not take 1 answer.")
    expect(cards.nth(3).get_by_role("alert")).to_contain_text("cancelled")
    button(cards.nth(2), "Refuse").click()
    expect(cards.nth(2)).to_contain_text("Refused by alice")
    answers = [
        (each["approved"], each["by"], each["reason"]) for each in server.records(many, "approval.decision")
    ]
    assert answers == [(True, "alice", "checked"), (True, "alice", "its own"), (False, "alice", "")]
    assert server.get(unseen["task_id"])["status"] == "paused"


def test_a_webhooks_link_opens_its_task_after_signing_in(visit, server):
    task = server.run("caps.shop.refund('linked')")
    page = visit(server, ALICE, at=f"#task={task['task_id']}", width=PHONE)
    expect(page.get_by_role("heading", level=1)).to_contain_text(task["task_id"])
    expect(button(page, "Approve")).to_be_in_viewport()


def test_a_finding_leads_to_its_place_in_the_report(visit, server):
    server.run("caps.shop.order('tea')\ncaps.shop.wipe('all')")
    page = visit(server, ALICE)
    page.get_by_role("link", name="Findings").click()
    page.get_by_role("article").first.get_by_role("link").first.click()
    expect(step := page.frame_locator("iframe").locator(":target")).to_contain_text("shop.wipe")
    expect(step).to_be_in_viewport()


def test_a_limited_approver_sees_their_clients_tasks_and_with_a_token_their_own(visit, tmp_path):
    tokens = Tokens(None, [("alice[client=acme]", ALICE)], [("acme", CLIENT), ("zeta", zeta := "z" * 20)])
    with Served(tmp_path, tokens=tokens) as server:
        acmes = server.run("caps.shop.refund('of acme')")
        both = visit(server, zeta, ALICE)
        start(both, "caps.shop.refund('of zeta')")
        expect(region(both, "Approval of shop.refund")).to_contain_text("of zeta")
        both.get_by_role("link", name="Waiting 1").click()
        expect(region(both, "Approval of shop.refund").locator(".arguments")).to_have_text('item = "of acme"')
        expect(visit(server, zeta, task=acmes).get_by_role("alert")).to_contain_text("There is no task")
