"""Stores the results of a run, and writes its report."""
