"""The frontend for Hugging Face folders: config.json and safetensors files."""
