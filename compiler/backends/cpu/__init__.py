"""The back end for processors: C source in, shared libraries out."""
