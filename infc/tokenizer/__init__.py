"""An artifact's tokenizer and chat template."""
