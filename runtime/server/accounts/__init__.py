"""API keys, and each key's limits, usage and share of the server."""
