"""Finds, parses, checks and writes GGUF files."""
