"""Models behind HTTP: OpenAI Chat Completions and Responses, and Anthropic Messages."""
