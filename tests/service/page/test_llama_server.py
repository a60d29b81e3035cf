"""A task through the page and a real llama.cpp server. Its model may be noise: this tests the path."""

from agent.llama_server import llama_server
from service.page.browsing import expect, region, start, status
from service.serving import CLIENT, Process


def test_the_page_shows_what_the_model_said(visit, tmp_path):
    with (
        llama_server() as url,
        Process(
            tmp_path, "--base-url", url, "--model", "stub", "--max-tokens", "40", "--max-steps", "2"
        ) as server,
    ):
        page = visit(server, CLIENT)
        task = server.wait(start(page, "Say hello.", "Task for the model")["task_id"])
        result = task["result"]
        assert result["stop_reason"] != "model_error" and not result["usage"]["estimated"], result
        expect(status(page)).to_have_text(task["status"])
        tokens = result["usage"]["input_tokens"] + result["usage"]["output_tokens"]
        expect(region(page, "Result")).to_contain_text(f"{tokens:,} tokens")
        expect(page.locator(".markdown").first).not_to_be_empty()
