"""The public schema: what a request may say, and what comes back for it."""
