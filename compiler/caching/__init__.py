"""Build keys, and the reuse of cached builds."""
