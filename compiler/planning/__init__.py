"""Decides a program's buffers and number formats, and which device runs each layer."""
