"""One request's state in an engine: its prompt, its sampling and its answer so far."""
