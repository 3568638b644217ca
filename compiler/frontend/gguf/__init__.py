"""The frontend for GGUF files, which traces the transformers model that their metadata describes."""
