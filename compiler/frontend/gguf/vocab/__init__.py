"""Makes a tokenizer and chat templates from GGUF metadata, as llama.cpp reads it."""
