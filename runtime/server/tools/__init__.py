"""Turns every API's kinds of tool into plain functions for the model, and its calls back."""
