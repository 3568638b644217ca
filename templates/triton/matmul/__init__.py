"""The Triton matmul: its launches, configurations, costs and templates."""
