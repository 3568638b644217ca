"""The health check, Prometheus metrics, and what the log may say of an error."""
