"""`coderuntime serve`. Its HTTP API is the public surface; nothing here is for import."""
