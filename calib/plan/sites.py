"""Which tensors are quantized, once each layer has its format.

An integer layer's input always is. An operator without weights, such as a pooling or an Add, runs
in integers only if its inputs are integers and its consumers want integers. So a transformer's
residual stream and a detector's tail stay float, with no special rule.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from calib.formats import Encoding, Format
from calib.formats.format import INT8
from calib.plan.outline import AttentionSteps, Clamp, Outline, Step
from calib.plan.placement import ATTENTION, Kernel

_Rounded = tuple[str, Format]  # A tensor, in one of the formats that its readers want.
# With 16 bits, one can be spared for values beyond any that calibration saw.
_HEADROOM = 2


@dataclass(frozen=True)
class Site:
    """A quantized tensor, and the nodes that read the quantized value. `None` means all."""

    tensor: str
    encoding: Encoding
    readers: tuple[str, ...] | None


def folded_clamp(step: Step, kept_float: Collection[str]) -> Clamp | None:
    return step.clamp if step.clamp and step.clamp.name not in kept_float else None


def result_of(step: Step, kept_float: Collection[str]) -> str:
    """The tensor that the step's kernel writes, after any fused Relu or Clip."""
    return (folded_clamp(step, kept_float) or step).output


class SiteFinder:
    """Given the kernel of each layer, finds `sites`, and the `kernels` of all integer nodes."""

    def __init__(
        self,
        outline: Outline,
        scheme: str,
        layers: Mapping[str, Kernel],
        kept_float: Collection[str],
    ) -> None:
        self._outline, self._scheme, self._kept_float = outline, scheme, kept_float
        self._rounded: dict[_Rounded, None] = {}  # A set that keeps its order.
        self._scale_from: dict[_Rounded, _Rounded] = {}
        self._implied: set[_Rounded] = set()  # Quantized by the backend, with no Q/DQ written.
        self._stored: set[_Rounded] = set()  # Tensors that exist only as integers.
        self.kernels: dict[str, Kernel] = {}
        self.attentions: list[AttentionSteps] = []

        for name, kernel in layers.items():
            self._run_in_integers(outline.steps[name], kernel)
        self._choose_bridges()
        # A user who asks for 4 bits or fp8 has not asked for INT8 attention.
        is_usual = layers and not any(kernel.format.on_request for kernel in layers.values())
        if is_usual and (fused := outline.placement.kernel(ATTENTION)):
            self._choose_attentions(fused)
        for name, kernel in self.kernels.items():
            if kernel.rounds_output and kernel.format.input:
                self._store_result(outline.steps[name], kernel.format.input)

    @property
    def sites(self) -> list[Site]:
        readers: dict[_Rounded, list[str]] = {each: [] for each in self._rounded}
        for name, kernel in self.kernels.items():
            for each in self._inputs(self._outline.steps[name], kernel):
                readers.get(each, []).append(name)
        sites = [
            Site(each[0], self.encoding(*each), None if each in self._stored else tuple(names))
            for each, names in readers.items()
            if each not in self._implied
        ]
        # What exists only as integers is written first, since other formats are made from it.
        stored = {tensor for tensor, _ in self._stored}
        return sorted(sites, key=lambda site: site.tensor in stored and site.readers is not None)

    def encoding(self, tensor: str, format: Format) -> Encoding:
        owner, _ = self._owner((tensor, format))
        ends = self._outline.ranges[owner]
        low, high = self._outline.extremes.get(owner, ends)
        if not format.is_integer:  # Clipping would gain nothing: small values have finer steps.
            return Encoding.covering(format, low, high)
        if format.dynamic:
            scheme = "asymmetric" if low >= 0 else "symmetric"
            encoding = Encoding.covering(format.under(scheme), 0, 1)
        elif format.levels[1] > INT8.unsigned().levels[1]:
            return Encoding.covering(format, _HEADROOM * low, _HEADROOM * high)
        else:
            encoding = Encoding.covering(format.under(self._scheme), *ends)
        return encoding if self._outline.placement.signed_activations else encoding.unsigned()

    def _run_in_integers(self, step: Step, kernel: Kernel) -> None:
        self.kernels[step.name] = kernel
        self._rounded.update(dict.fromkeys(self._inputs(step, kernel)))

    def _choose_bridges(self) -> None:
        steps = self._outline.steps
        layers = [(steps[name], kernel) for name, kernel in self.kernels.items()]
        order = {step.output: index for index, (step, _) in enumerate(layers)}
        results = {self._result(*each) for each in layers}
        available = {*self._rounded, *results}
        candidates = []
        for step in steps.values():
            kernel = step.bridge
            if (
                kernel
                and self._may_round(step)
                and available.issuperset(self._inputs(step, kernel))
            ):
                candidates.append((step, kernel))
                available.add(self._result(step, kernel))
        for step, kernel in reversed(candidates):
            if self._result(step, kernel) not in self._rounded:
                continue
            self.kernels[step.name] = kernel
            inputs = self._inputs(step, kernel)
            if kernel.fused and step.operator == "Concat":
                # The layers before it can round to its scale, and need none of their own.
                inputs = [
                    x for x in inputs if x not in results or x[0] not in self._outline.read_once
                ]
            elif kernel.fused and not step.keeps_values:
                # The later layer's kernel adds the residual to its own sums, so its own result
                # needs no quantizing.
                own = [x for x in inputs if x[0] in order and x[0] in self._outline.read_once]
                if own:
                    inputs.remove(max(own, key=lambda x: order[x[0]]))
            self._rounded.update(dict.fromkeys(inputs))
            if step.keeps_values:
                self._share_scale(inputs[0], step, kernel)

    def _choose_attentions(self, kernel: Kernel) -> None:
        for attention in self._outline.attentions:
            products = [self._outline.steps[name] for name in (attention.scores, attention.mixing)]
            allowed = all(step.name not in self._kept_float for step in products)
            if allowed and all(x in self._outline.ranges for y in products for x in y.operands):
                self.attentions.append(attention)
                for step in products:
                    self._run_in_integers(step, kernel)

    def _may_round(self, step: Step) -> bool:
        tensors = (*step.operands, result_of(step, self._kept_float))
        return step.name not in self._kept_float and all(x in self._outline.ranges for x in tensors)

    def _share_scale(self, source: _Rounded, step: Step, kernel: Kernel) -> None:
        """Give a reshape's or pooling's input and output one scale.

        That is the output's, which loses nothing, unless the input has other consumers.
        """
        result = (step.output, source[1])
        if source[0] in self._outline.read_once:
            self._scale_from[source] = result
            if kernel.fused:
                self._implied.add(source)
        else:
            self._scale_from[self._owner(result)] = source

    def _store_result(self, step: Step, format: Format) -> None:
        result, clamp = (result_of(step, self._kept_float), format), step.clamp
        self._rounded[result] = None
        self._stored.add(result)
        if clamp and clamp.output == result[0] and not _implies(self.encoding(*result), clamp):
            # The kernel quantizes with the clamp's scale, and the clamp runs after it.
            before = (step.output, format)
            self._rounded[before], self._scale_from[before] = None, result
            self._stored.add(before)

    def _inputs(self, step: Step, kernel: Kernel) -> list[_Rounded]:
        format = kernel.format.input
        return [(name, format) for name in step.operands] if format else []

    def _result(self, step: Step, kernel: Kernel) -> tuple[str, Format | None]:
        return result_of(step, self._kept_float), kernel.format.input

    def _owner(self, rounded: _Rounded) -> _Rounded:
        while rounded in self._scale_from:
            rounded = self._scale_from[rounded]
        return rounded


def _implies(encoding: Encoding, clamp: Clamp) -> bool:
    """Whether quantization already clips as much as the clamp does."""
    low, high = encoding.limits
    return clamp.bounds[0] <= low and high <= clamp.bounds[1] + encoding.scale / 2
