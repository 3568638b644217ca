"""Traces the PyTorch code of a transformers model into the IR."""
