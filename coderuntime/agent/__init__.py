"""An agent that acts in code, on any model endpoint."""

from coderuntime.agent.agent import Agent
from coderuntime.agent.checks import command_check
from coderuntime.agent.endpoint.client import Endpoint
from coderuntime.agent.model import Message, Model, ModelError, Reply, Request, ToolCall, Usage
from coderuntime.agent.outcome import AgentEvent, AgentResult, CheckResult
from coderuntime.agent.restore import is_agent_log
from coderuntime.agent.stand_ins import RecordedModel, ScriptedModel

__all__ = [
    "Agent", "AgentEvent", "AgentResult", "CheckResult", "Endpoint", "Message", "Model", "ModelError",
    "RecordedModel", "Reply", "Request", "ScriptedModel", "ToolCall", "Usage", "command_check",
    "is_agent_log",
]  # fmt: skip
