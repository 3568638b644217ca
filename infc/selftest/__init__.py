"""Checks every kernel, and small models end to end, on whatever device is there."""
