import pytest


@pytest.fixture(scope="module")
def new_database():
    return lambda: None


@pytest.fixture
def visit(browser):
    """Open a server's page in a browser of its own. No script may fail, nor break the page's policy."""
    from service.page.browsing import sign_in

    errors, contexts = [], []

    def note(message):
        from_page = "/assets/" in message.location["url"]
        if from_page and ("Content Security Policy" in message.text or "Trusted" in message.text):
            errors.append(message.text)

    def visit(server, *tokens, task=None, at="", width=1280):
        contexts.append(
            browser.new_context(viewport={"width": width, "height": 860}, reduced_motion="reduce")
        )
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", note)
        page.goto(f"{server.url}/#/tasks/{task['task_id']}" if task else f"{server.url}/{at}")
        for token in tokens:
            if token != tokens[0]:
                page.get_by_role("button", name="Tokens").click()
            sign_in(page, token)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not errors
