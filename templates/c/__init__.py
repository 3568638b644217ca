"""The C templates of the CPU's kernels, and the Python that configures and renders them."""
