"""The cache on disk of builds, packed weights, kernels and passed checks."""
