"""The frontend for ONNX decoders, which translates their graphs op by op."""
