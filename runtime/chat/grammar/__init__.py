"""Structured output: llguidance grammars for schemas and tool calls, and the token masks they give."""
