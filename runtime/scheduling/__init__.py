"""Decides what each step computes. Nothing here touches a device or reads a clock."""
