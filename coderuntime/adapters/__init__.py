"""coderuntime inside other agent frameworks, one module for each. docs/integrations.md has the lines."""
