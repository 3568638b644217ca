"""Renders probe conversations with a chat template to learn its format and its capabilities."""
