"""Number formats of weights, activations and the KV cache, with their NumPy reference code."""
