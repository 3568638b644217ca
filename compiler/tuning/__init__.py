"""`infc tune`: times the candidates of an artifact's kernels on a device, and records the fastest."""
