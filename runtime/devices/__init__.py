"""The back ends at run time, each in a folder behind `registry.py`."""
