"""Files on disk: their hashes, safe memory mappings, and the safetensors container."""
