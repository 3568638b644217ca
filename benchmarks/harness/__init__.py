"""The code that the benchmark scripts share."""
