"""Reads models into the IR."""
