"""The Triton kernels that keep a recurrent state: the convolution and the delta rule."""
