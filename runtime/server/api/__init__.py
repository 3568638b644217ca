"""The APIs: what turns a body into requests, and the engine's deltas into a response."""
