"""The Triton templates of a card's kernels, and the Python that configures and renders them."""
