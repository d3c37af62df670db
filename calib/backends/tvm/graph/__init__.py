"""From an ONNX graph to a Relax module of scheduled CPU kernels."""
