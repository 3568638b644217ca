"""Descriptions of kernels, and the templates that turn them into the source code of each back end."""
