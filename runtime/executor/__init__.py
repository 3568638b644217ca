"""Runs steps on stages of devices, and copies pages between those devices and RAM."""
