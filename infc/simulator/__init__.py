"""A simulated CUDA driver, which runs kernels' source in Triton's interpreter and is stricter than a card.

It sees no races inside a block, and says nothing about speed.
"""
