"""From a model to an artifact: frontends, kernel emission and weight packing."""
