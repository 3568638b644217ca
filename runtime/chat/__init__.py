"""Turns a conversation into a prompt's tokens, and an answer's tokens into reasoning, text and tool calls."""
