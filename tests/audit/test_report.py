import pytest
from audit_support import FIXTURES, HOSTILE, KEY, Script, audit, copy_fixtures
from drawn import showing

from coderuntime.audit import report
from coderuntime.audit.report import render_report


@pytest.fixture
def visit(browser, tmp_path):
    """Open a report from a file, and check afterwards that it fetched nothing and logged no error."""
    problems, contexts = [], []

    def visit(html, **options):
        (path := tmp_path / "report.html").write_text(html, encoding="utf-8")
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on(
            "request",
            lambda request: request.url.partition("#")[0] == path.as_uri() or problems.append(request.url),
        )
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.goto(path.as_uri())
        return page

    visit.problems = problems
    yield visit
    for context in contexts:
        context.close()
    assert problems == []


def shown_steps(page):
    return page.locator(".step:visible > details > summary .what b").all_inner_texts()


def test_a_finding_leads_to_its_call_and_line_of_code_by_keyboard(visit):
    page = visit(render_report(FIXTURES / "refunds.jsonl", KEY))
    assert page.locator("h2").first.inner_text().startswith("Needs a look")
    assert page.locator(".findings .high b").all_inner_texts() == [
        "Sensitive data sent",
        "Outcome unknown",
    ]
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert "The mail server hung up" in page.locator(".step.lit").inner_text()
    assert page.locator(".code .lit").inner_text() == 'caps.mail.send("partner@example.com", rows)'
    page.keyboard.press("k")
    assert "secrets/customers.csv" in page.locator(".code .lit").inner_text()

    page.get_by_text("File changes", exact=True).click()
    assert shown_steps(page) == ["fs.edit"]
    assert page.locator(".added:visible").inner_text().strip() == "+timeout = 30"
    page.keyboard.press("ArrowLeft")
    assert set(shown_steps(page)) == {"approval", "shop.refund"}
    page.keyboard.press("/")
    page.keyboard.type("daily limit")
    assert shown_steps(page) == ["approval", "shop.refund"]


def test_hostile_text_stays_text_and_the_policy_blocks_injected_script(visit, tmp_path):
    text = f"</script></style></dd>{HOSTILE}"
    script = Script(tmp_path, code=f"# {text}", labels={text: text})
    script.call(text, text, "denied", rule=text).add("stage.start", {"files": [{"path": text, "diff": text}]})
    page = visit(render_report(script.finish(stdout=text)))
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert "<img src=x" in page.locator(".code").inner_text()
    assert "\\u202e" in page.locator(".code").inner_text()
    assert visit.problems == []
    page.evaluate(
        "document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))"
    )
    assert page.evaluate("window.ran") is None
    assert "Content Security Policy" in visit.problems.pop()


def test_the_browser_draws_a_runs_pictures(visit, make_runtime):
    with make_runtime().session() as session:
        session.run(showing(1, 2))
    images = visit(render_report(session.log)).locator(".images img:visible").all()
    assert [each.evaluate("image => image.decode().then(() => image.naturalWidth)") for each in images] == [
        1,
        1,
    ]


def test_a_parent_links_to_its_child_and_reads_without_scripts(visit):
    page = visit(render_report(FIXTURES / "agent.jsonl"), java_script_enabled=False)
    assert page.locator(".session").count() == 2
    assert page.locator(".session").first.locator(".link a").get_attribute("href") == "#" + page.locator(
        ".session"
    ).last.get_attribute("id")
    assert shown_steps(page).count("model said") == 5


def test_a_link_that_names_a_session_by_number_leads_to_its_call(visit, tmp_path):
    page = visit(render_report(Script(tmp_path, "order-7").call().call(resource="second").finish()))
    page.evaluate("location.hash = '#s1-5'")
    page.reload()
    assert "second" in page.locator(".step.lit").inner_text()


def test_ten_thousand_calls_are_paged_and_each_can_be_reached(visit, tmp_path):
    script = Script(tmp_path)
    for number in range(10_000):
        script.call(resource=f"file-{number}.txt", status="denied" if number == 9000 else "ok")
    page = visit(render_report(script.finish()))
    visible = "document.querySelectorAll('.step:not([hidden])').length"
    assert page.evaluate(visible) < 100
    for key in ("Tab", "Tab", "Enter"):  # Playwright's own selectors take seconds on a page this large.
        page.keyboard.press(key)
    assert "file-9000.txt" in page.evaluate("document.querySelector('.step.lit').innerText")
    page.keyboard.press("/")
    page.keyboard.insert_text("file-7777.")
    assert page.evaluate("document.getElementById('matches').value").startswith("1 of")
    assert page.evaluate(visible) == 1


def test_a_report_says_what_it_left_out_and_keeps_what_findings_cite(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_MOST_STEPS", 4)
    script = Script(tmp_path).call().call().call(resource="dropped").call(resource="cited", status="denied")
    html = render_report(script.finish())
    assert "3 later steps did not fit" in html
    assert 'id="s.s1.9"' in html and "dropped" not in html


def test_a_folders_report_leads_with_the_log_that_does_not_verify(tmp_path):
    logs = copy_fixtures(tmp_path)
    (logs / "junk.jsonl").write_text("junk\n")
    assert audit("report", logs, "-o", tmp_path / "all.html").status == 0
    html = (tmp_path / "all.html").read_text(encoding="utf-8")
    assert html.index("The log does not verify") < html.index("Outcome unknown") < html.index("orders/7")
