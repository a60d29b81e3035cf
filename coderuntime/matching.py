"""How rules and schemas read URLs, globs and patterns, for capabilities that must agree with them."""

from coderuntime.core.binding.patterns import pattern_problem as pattern_problem
from coderuntime.core.policy.globs import compile_glob
from coderuntime.core.policy.urls import Url, normal_host, parse_url
from coderuntime.core.policy.urls import forgiven as forgiven

__all__ = ["Url", "compile_glob", "normal_host", "parse_url"]
