"""Data that describes how a model writes its reasoning, text and tool calls."""
