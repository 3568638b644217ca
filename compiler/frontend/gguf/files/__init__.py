"""Finds GGUF files and parses their headers."""
