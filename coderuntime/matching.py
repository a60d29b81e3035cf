"""The URL normaliser and the glob matcher that rules use, for capabilities that must agree with them."""

from coderuntime.core.policy.globs import compile_glob
from coderuntime.core.policy.urls import Url, normal_host, parse_url

__all__ = ["Url", "compile_glob", "normal_host", "parse_url"]
