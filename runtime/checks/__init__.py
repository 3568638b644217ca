"""Compares what a device computes with the IR evaluator."""
