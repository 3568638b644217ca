"""The back ends, which turn kernel descriptions into machine code. `base.py` has their interface."""
