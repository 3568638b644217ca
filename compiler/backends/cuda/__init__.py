"""The back end for NVIDIA cards: Triton source in, checked cubins out."""
