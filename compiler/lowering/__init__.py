"""Turns each fused op into the description of a kernel, which the back ends render."""
