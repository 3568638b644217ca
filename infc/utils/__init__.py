"""Helpers that every layer shares: users' paths and text files, sizes, and progress reports."""
