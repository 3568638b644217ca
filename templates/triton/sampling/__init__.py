"""The Triton kernel that chooses tokens."""
