"""The cases that check results."""
