"""Runs artifacts. It imports no torch, Triton or transformers, and compiles nothing."""
