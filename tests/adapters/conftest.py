import os
import socket

import pytest

pytest.register_assert_rewrite("adapters.contract", "adapters.pausing")

# The frameworks read these when they are imported.
os.environ.update(
    DO_NOT_TRACK="1",
    FASTMCP_CHECK_FOR_UPDATES="off",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
)


@pytest.fixture
def offline(monkeypatch):
    """Stop any name look-up before it is made, and fail the test even if the framework hides the error."""
    asked = []

    def refuse(host, *args, **options):
        asked.append(host)
        raise OSError("these tests use no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert asked == []
