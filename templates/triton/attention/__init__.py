"""Paged attention in Triton: its launches, configurations, costs and templates."""
