"""The path from a checkpoint's tensors to packed weights, and the loader of an artifact's weights."""
