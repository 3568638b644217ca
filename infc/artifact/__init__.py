"""An artifact's folder, which the compiler writes and the runtime reads, and the step table of its kernels."""
