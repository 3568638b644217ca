"""Takes an artifact from its folder to an executor that is ready for steps."""
