"""The compiler. `build.py` starts from a model and `rebuild.py` from an artifact; both end in `driver.py`."""
