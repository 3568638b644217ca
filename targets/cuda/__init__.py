"""NVIDIA cards: their descriptions, their cost model and the cubin format."""
