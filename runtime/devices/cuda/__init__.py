"""The CUDA back end at run time: NVIDIA's driver, its cards, and an artifact's cubins on them."""
