"""An agent's task from the form to its answer, through `coderuntime serve` and a scripted model's server."""

import pytest
from agent.model_server import PROTOCOLS, ModelServer, Turn, python
from service.page.browsing import activity, button, expect, region, start
from service.serving import ALICE, CLIENT, Process


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_task_is_approved_in_another_browser_and_answered_once(visit, tmp_path, protocol):
    script = [
        python("caps.fs.write('total.txt', '42')\nprint(6 * 7)", text="I will save it."),
        Turn("The total is **42**."),
    ]
    (root := tmp_path / "files").mkdir()
    with ModelServer(script) as model:
        flags = ["--base-url", model.url, "--model", "scripted", "--protocol", protocol]
        with Process(tmp_path, *flags, "--root", "files", "--ask", "fs.write") as server:
            client, approver = visit(server, CLIENT), visit(server, ALICE)
            start(client, "Save the total.", "Task for the model")
            expect(activity(client)).to_contain_text("I will save it.")
            button(region(approver, "Approval of fs.write"), "Approve").click()
            expect(region(client, "Result").locator("strong")).to_have_text("42")
            expect(activity(client).locator(".stdout")).to_have_text("42")
            expect(client.get_by_role("main").get_by_text("The total is")).to_have_count(1)
    assert (root / "total.txt").read_text() == "42" and all(protocol in path for path in model.paths)
