"""`infc serve`: the engine behind OpenAI's Completions API."""
