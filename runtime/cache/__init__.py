"""The prefix cache: KV pages on the devices, in pinned RAM and on disk."""
