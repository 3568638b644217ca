"""Finds and parses an ONNX model's files: the graph, its external data and its configs."""
