"""The schema of an artifact's `manifest.json`, as frozen pydantic models."""
