"""Choosing formats: run each backend's plan, and raise precision until it meets the target."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from calib import progress
from calib.calibration import graphs, planning, probes
from calib.calibration.aside import Split
from calib.calibration.goal import Findings, Goal, Mix, mix_key
from calib.calibration.judge import LIMIT_DB, Judge, Score
from calib.calibration.layer_noise import measure_noise
from calib.calibration.mixes import MARGIN_DB, gave_up, has_free_layers, moves_for
from calib.calibration.result import Calibration
from calib.calibration.table_noise import measure_tables
from calib.calibrators import Range
from calib.errors import CalibWarning, ModelError, OptionError
from calib.graph import Model
from calib.graph.session import Session
from calib.interface import lookup
from calib.interface.base import Backend
from calib.plan import search
from calib.plan.noise import Noise, as_noise, predicted_noise
from calib.plan.plan import Plan

_REFERENCE = "onnxruntime"
# TVM's rewrite matters to accuracy: it quantizes an LSTM's hidden state.
_RESPELT = (_REFERENCE, "tvm")
_MOST_RETURNS = 4
_CAUTION = 1.25  # After a failed trial, the next aims for this many times less noise.
_TIGHT = 0.7  # A plan that passes with under this share of the allowed noise gets one faster try.
_HOPELESS = 4  # A plan predicted to have this many times the allowed noise is not even tried.
# (samples, dB): a trial ends after this many samples if it is this far from the SQNR target.
_EARLY_ENDS = ((8, 4.0), (16, 2.0))
# The SQNR that users are told needs at least this many samples and output values.
_ENOUGH_SAMPLES, _ENOUGH_VALUES = 32, 4096
# The same limits for a language model, in tokens instead of samples.
_EARLY_TOKENS, _ENOUGH_TOKENS = ((128, 4.0), (256, 2.0)), 512


def choose_formats(
    calibration: Calibration, model: Model, goal: Goal, split: Split, unseen: Mapping[str, Range]
) -> Findings:
    """Find, for each built-in backend, the fastest formats that meet the goal.

    `unseen` has each tensor's extremes without the held-out samples.
    """
    plans = _default_plans(calibration, model)
    floats = replace(model, onnx=graphs.rescaled(calibration, model))
    keeps_tokens = goal.keeps_tokens and has_free_layers(plans[0][1])
    with Judge(floats, split.aside(), keeps_tokens) as judge:
        if goal.language:
            judge.run_ahead(model, _ENOUGH_TOKENS)
        trials = _Trials(calibration, model, judge, goal, unseen, plans[0][0])
        noise: Noise = {}
        excess = 1.0
        for index, (backend, plan) in enumerate(plans):
            moves = moves_for(goal, plan, {})
            is_hopeless = predicted_noise(plan, noise) > _HOPELESS * as_noise(goal.floor_db)
            if not moves or (not is_hopeless and trials.passes(backend, plan)):
                continue
            # Float attention is always the first move, so try it before measuring any layer.
            simpler = search.apply(plan, moves[:1])
            if plan.decisions.attentions and not is_hopeless and trials.passes(backend, simpler):
                plans[index] = backend, simpler
                continue
            if (allowed := _allowed_noise(plan, backend, moves, trials)) is None:
                continue
            noise = noise or trials.measure_noise(any(has_free_layers(x) for _, x in plans))
            finer = _finer_by_prediction if goal.language else _finer
            plans[index] = backend, (plan := finer(plan, backend, noise, allowed, excess, trials))
            excess = _excess(plan, trials.score(backend, plan), noise)
            excess = excess if goal.language else max(excess, 1)
        scores = [(plan, trials.score(backend, plan)) for backend, plan in plans]
    first, figure = scores[0]
    _warn_if_missed(first, figure.sqnr_db, goal.floor_db)
    mixes = {
        mix_key(plan.backend, plan.scheme): _mix(plan, score, calibration.excluded)
        for plan, score in scores
    }
    excess = max(1.0, *(_excess(plan, score, noise) for plan, score in scores))
    return Findings(mixes, figure.samples, not split.has_aside, noise, excess)


def _mix(plan: Plan, score: Score, excluded: Collection[str]) -> Mix:
    found = {name: choice for name, choice in plan.choices.items() if name not in excluded}
    return Mix(found, plan.signature, score.sqnr_db, plan.shares)


def _excess(plan: Plan, score: Score, noise: Noise) -> float:
    predicted = predicted_noise(plan, noise)
    return as_noise(score.merit_db) / predicted if predicted and score.merit_db else 1.0


def _default_plans(calibration: Calibration, model: Model) -> list[tuple[Backend, Plan]]:
    """The default plan of each backend that has the requested formats, ONNX Runtime's first."""
    plans, refusals = [], []
    for backend in map(lookup.backend, lookup.BACKEND_NAMES):
        try:
            plans.append((backend, planning.plan_for(calibration, model, backend, None, None)))
        except OptionError as refusal:
            refusals.append(refusal)
            continue
        formats = (x.weights.format for x in plans[0][1].layers.values() if x.weights)
        if any(format.block_size for format in formats) and not has_free_layers(plans[0][1]):
            break  # There is nothing to choose for the others, and the model may be large.
    if not plans:
        raise refusals[-1]
    return plans


def _finer(
    plan: Plan, backend: Backend, noise: Noise, allowed: float, excess: float, trials: _Trials
) -> Plan:
    """The fastest plan that trials find within the `allowed` noise.

    `excess` is the ratio of measured to predicted noise on the previous backend.
    """
    moves = moves_for(trials.goal, plan, noise)
    guess = search.predicted_count(plan, noise, moves, allowed / excess)
    with progress.task(f"Choosing formats for {backend.name}") as task:

        def trial(candidate: Plan) -> float:
            task.advance()
            return trials.noise(backend, candidate) / allowed

        return search.fastest_passing(plan, noise, moves, trial, guess, _MOST_RETURNS)


def _finer_by_prediction(
    plan: Plan, backend: Backend, noise: Noise, allowed: float, excess: float, trials: _Trials
) -> Plan:
    """Like `_finer`, but trusting predictions more, as a language model is slow to run.

    Each trial corrects `excess`, the ratio of measured to predicted noise.
    """
    moves = moves_for(trials.goal, plan, noise)
    failing, enough = 0, len(moves)
    with progress.task(f"Choosing formats for {backend.name}") as task:
        while True:
            count = max(search.predicted_count(plan, noise, moves, allowed / excess), failing + 1)
            if count >= enough:
                break
            measured = trials.noise(backend, tried := search.apply(plan, moves[:count]))
            task.advance()
            found, is_second = measured / (predicted_noise(tried, noise) or 1), enough < len(moves)
            if measured <= allowed or trials.passes(backend, tried):
                enough, excess = count, found or excess
            else:
                failing, excess = count, _CAUTION * max(excess, found)
            if is_second or (enough == count and measured > _TIGHT * allowed):
                break
    return search.apply(plan, moves[:enough])


def _allowed_noise(
    plan: Plan, backend: Backend, moves: Sequence[search.Move], trials: _Trials
) -> float | None:
    """The noise that a search should aim for, or `None` if searching would gain nothing."""
    allowed, finest = as_noise(trials.goal.floor_db + MARGIN_DB), search.apply(plan, moves)
    if not finest.is_float and not trials.passes(backend, finest):
        # The formats that the user named miss the target on their own. Allow for their noise,
        # instead of making every other layer float.
        allowed += trials.noise(backend, finest)
        if trials.noise(backend, plan) <= allowed:
            return None
    return allowed


def _warn_if_missed(plan: Plan, sqnr_db: float | None, floor_db: float) -> None:
    if sqnr_db is not None and sqnr_db < floor_db:
        problem = (
            f"the formats and ranges that were asked for leave {sqnr_db:.1f} dB on {plan.backend}"
        )
    elif gave_up(plan):
        problem = f"only float layers reach it on {plan.backend}, so that is the plan"
    else:
        return
    message = f"the floor is an SQNR of {floor_db:g} dB, and {problem}; `inspect` shows why"
    warnings.warn(message, CalibWarning, stacklevel=5)


@dataclass
class _Trials:
    """Runs plans on the held-out samples. Plans that compute the same thing run once."""

    calibration: Calibration
    model: Model
    judge: Judge
    goal: Goal
    unseen: Mapping[str, Range]
    reported: Backend  # The backend whose SQNR users are told.
    _scores: dict[str, Score] = field(default_factory=dict)

    def passes(self, backend: Backend, plan: Plan) -> bool:
        merit_db = self.score(backend, plan).merit_db
        return merit_db is None or merit_db >= self.goal.floor_db

    def noise(self, backend: Backend, plan: Plan) -> float:
        merit_db = self.score(backend, plan).merit_db
        return 0.0 if merit_db is None else as_noise(merit_db)

    def score(self, backend: Backend, plan: Plan) -> Score:
        if plan.signature not in self._scores:
            self._scores[plan.signature] = score = Score(self.judge)
            if self.judge.tensors:
                self._run(backend, plan, score)
        return self._scores[plan.signature]

    def measure_noise(self, of_layers: bool) -> Noise:
        calibration = self.calibration
        every = self.narrowed(planning.plan_on(calibration, self.model, probes.EVERY_FORMAT))
        adjustments, samples = calibration.adjustments, calibration.samples
        layers = measure_noise(self.judge, every, adjustments, samples) if of_layers else {}
        return {**layers, **measure_tables(self.judge, every)}

    def narrowed(self, plan: Plan) -> Plan:
        """The plan with its ranges as they would be without the held-out samples."""

        def narrow(ranges: Mapping[str, Range]) -> dict[str, Range]:
            bounds = ((name, ends, self.unseen.get(name, ends)) for name, ends in ranges.items())
            return {name: (max(x[0], y[0]), min(x[1], y[1])) for name, x, y in bounds}

        old = plan.outline
        outline = replace(old, ranges=narrow(old.ranges), extremes=narrow(old.extremes))
        return replace(plan, outline=outline)

    def _run(self, backend: Backend, plan: Plan, score: Score) -> None:
        """Run a plan on ONNX Runtime: as deployed for that backend, simulated for any other."""
        narrowed, watched = self.narrowed(plan), self.judge.tensors
        graph = graphs.quantized_graph(self.calibration, self.model, narrowed, watched)
        is_own = backend.name == _REFERENCE
        if backend.name in _RESPELT:
            backend.respell(graph, graphs.float_nodes(plan))
        with Session(graph, self.judge.tensors, literal=not is_own) as session:
            for piece in self.judge:
                try:
                    score.add(piece, session(piece.inputs))
                # Quantization changed a data-dependent shape, and a later node failed.
                except ModelError:
                    score.add(piece, [0 * each for each in piece.wanted])
                if self._is_settled(score, backend is self.reported):
                    return

    def _is_settled(self, score: Score, to_report: bool) -> bool:
        margin = (LIMIT_DB if score.merit_db is None else score.merit_db) - self.goal.floor_db
        distance = -margin if to_report else abs(margin)
        if score.tokens:
            return any(score.tokens >= count and distance > far for count, far in _EARLY_TOKENS)
        if score.samples >= _ENOUGH_SAMPLES and score.values >= _ENOUGH_VALUES:
            return True
        return any(score.samples >= count and distance > far for count, far in _EARLY_ENDS)
