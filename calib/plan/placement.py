"""What a backend can run in 8 bits, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """A backend's rules for where Q/DQ pairs go and how they are written."""

    # Weighted operators that have an integer kernel, and the most spatial axes it handles.
    layers: frozenset[str] = frozenset({"Conv", "Gemm", "MatMul"})
    spatial_axes: int = 2
    # Unweighted operators that run in 8 bits when they stand between integer layers.
    bridges: frozenset[str] = frozenset(
        {"Add", "AveragePool", "Concat", "GlobalAveragePool", "ReduceMean"}
        | {"Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
    )
    # Operators whose kernel can only write 8 bits, so that every reader sees the rounded value.
    always_requantized: frozenset[str] = frozenset()
    # Whether a layer adds the skip connection itself, with no Q/DQ between it and the Add.
    fuses_residual: bool = False
    # Whether the backend itself moves rounding up through a MaxPool or a reshape.
    propagates_grids: bool = False
    # Whether biases are int32, at the product of the input's scale and the weight's.
    integer_bias: bool = False
    # Whether a MatMul of fixed shape gets its bias as a row. ONNX Runtime would join a vector
    # with it into a float Gemm.
    row_bias: bool = False
    # Whether activations are int8, which needs the symmetric scheme, and not uint8.
    signed_activations: bool = False
    # Whether weights stay float in the file, behind a Q/DQ pair of their own.
    float_weights: bool = False
    # Operators whose weights get one scale, and not one for each channel.
    per_tensor_weights: frozenset[str] = frozenset()
    # Whether the two MatMuls around a Softmax get Q/DQ on both of their inputs.
    attention: bool = False
    # Whether neighbouring weights are kept small enough for a CPU without VNNI; see pairs.py.
    paired_weights: bool = False
    # Whether the runtime also takes uint8 weights, on a slower kernel that needs no such limit.
    unsigned_weights: bool = False
