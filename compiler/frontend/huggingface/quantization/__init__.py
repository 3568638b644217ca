"""Reads quantised checkpoints: each library's config, and the tensors that it describes."""
