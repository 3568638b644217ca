"""KV pages, wherever they lie: on the devices, in pinned RAM or on disk.

`pool.py` and `tiers.py` decide, and hold no tensors. `mover.py` and `disk.py` carry their decisions out.
"""
