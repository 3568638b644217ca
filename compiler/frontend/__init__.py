"""Reads models into the IR. `registry.py` chooses among the frontends for Hugging Face folders, GGUF and ONNX."""
