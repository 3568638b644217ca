"""The cases that measure speed."""
