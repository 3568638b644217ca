"""Reads a model's tokenizer, chat templates and generation settings, for every frontend."""
