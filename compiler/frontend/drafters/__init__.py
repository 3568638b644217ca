"""Reads the drafters that work on a model's hidden states: EAGLE-3, DFlash and DFlash2."""
