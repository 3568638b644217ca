"""Builds a request's prompt: reads its content, adapts its messages to the template and tokenises it."""
