"""Streaming parsers that split a model's output into reasoning, text and tool calls."""
