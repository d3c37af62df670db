"""What calib knows about operators, in one table."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, Flag, auto

import onnx_ir as ir

from calib.graph import work
from calib.graph.editing import operator


class Role(Enum):
    """The part that an operator can play among integer kernels."""

    LAYER = auto()  # Multiplies input 0 by the weights in input 1.
    CLAMP = auto()  # Bounds its input, so it folds into the operator before it.
    MOVE = auto()  # Only rearranges values, so input and output share a scale.
    SELECT = auto()  # Picks among values in a way that commutes with rounding: a shared scale too.
    COMBINE = auto()  # Computes new values, which need a scale of their own.


class Trait(Flag):
    NONE = 0
    COPIES = auto()  # Every value of its result is one of input 0.
    RESHAPES = auto()  # The values keep their order, too.
    POOLS = auto()  # It reduces windows of each channel, or the whole channel.
    KEEPS_GAIN = auto()  # f(gain * x) = gain * f(x), for a positive gain in each channel.
    JOINS = auto()  # All its inputs are data; none is a shape or a setting.
    READS_SHAPE = auto()  # It does not look at the values.
    RANDOM = auto()


@dataclass(frozen=True)
class Rule:
    role: Role | None = None
    traits: Trait = Trait.NONE
    multiply_adds: work.Formula | None = None  # For operators whose input 1 can be weights.
    channel_axis: Callable[[ir.Node], int] = lambda node: 0  # The weights' output-channel axis.


def _gemm_axis(node: ir.Node) -> int:
    return 0 if node.attributes.get_int("transB", 0) else 1


_POOLING, _RESHAPING = Trait.POOLS | Trait.KEEPS_GAIN, Trait.COPIES | Trait.RESHAPES
_TABLE = {
    "Conv": Rule(Role.LAYER, multiply_adds=work.convolution),
    "ConvTranspose": Rule(Role.LAYER, multiply_adds=work.convolution, channel_axis=lambda _: 1),
    "Gemm": Rule(Role.LAYER, multiply_adds=work.matrix_product, channel_axis=_gemm_axis),
    "MatMul": Rule(Role.LAYER, multiply_adds=work.matrix_product, channel_axis=lambda _: 1),
    "DeformConv": Rule(multiply_adds=work.convolution),
    "GRU LSTM RNN": Rule(multiply_adds=work.recurrence),
    "Clip": Rule(Role.CLAMP),
    "Relu": Rule(Role.CLAMP, Trait.KEEPS_GAIN),
    "LeakyRelu": Rule(traits=Trait.KEEPS_GAIN),
    "Identity": Rule(traits=Trait.COPIES | Trait.KEEPS_GAIN),
    "Flatten Reshape Squeeze": Rule(Role.MOVE, _RESHAPING),
    "Transpose Unsqueeze": Rule(Role.MOVE, Trait.COPIES),
    "Cast CastLike Expand Gather GatherND Slice Split Tile": Rule(traits=Trait.COPIES),
    "MaxPool": Rule(Role.SELECT, _POOLING),
    "GlobalMaxPool": Rule(traits=_POOLING),
    "Add Concat": Rule(Role.COMBINE, Trait.JOINS),
    "AveragePool GlobalAveragePool": Rule(Role.COMBINE, _POOLING),
    "ReduceMean": Rule(Role.COMBINE),
    "Shape Size": Rule(traits=Trait.READS_SHAPE),
    "Bernoulli Multinomial": Rule(traits=Trait.RANDOM),
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike": Rule(traits=Trait.RANDOM),
}
RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
_UNKNOWN = Rule()


def rule_of(node: ir.Node) -> Rule:
    return RULES.get(operator(node), _UNKNOWN)


def role(node: ir.Node) -> Role | None:
    return rule_of(node).role


def has(node: ir.Node, trait: Trait) -> bool:
    return trait in rule_of(node).traits


def operators_in(*roles: Role) -> frozenset[str]:
    return frozenset(name for name, rule in RULES.items() if rule.role in roles)
