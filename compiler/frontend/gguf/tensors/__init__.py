"""Pairs a GGUF file's tensors with a traced model's parameters."""
