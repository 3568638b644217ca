"""Kernel templates for both back ends, their typed parameters and their tuning spaces."""
