"""Turns GGUF metadata into the settings of a transformers config."""
