"""From kernel descriptions to machine code."""
