"""Runs each case in a process of its own."""
