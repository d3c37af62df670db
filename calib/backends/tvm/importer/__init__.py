"""From an ONNX graph to plain Relax: its own operators, with Q/DQ around them."""
