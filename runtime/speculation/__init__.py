"""Guesses at the next tokens. A guess counts only if it equals the token that the model samples there."""
