"""Translates ONNX ops into the IR."""
