"""A model and its data, read once and put on the shelf for jobs to take."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib.calibration.calibrate import load_and_record
from calib.calibration.defaults import refuse_feeding_defaults
from calib.data import Recording, record
from calib.data.rebatch import first_samples, rebatch
from calib.data.sources.base import Source as BatchSource
from calib.data.stream import Stream
from calib.errors import DataError
from calib.graph import Model, load_model
from calib.graph.storage import write_onnx
from calib.signature import TensorSpec
from calib.sweeps.grid import Draw, Source
from calib.sweeps.shelf import Shelf


@dataclass(frozen=True)
class ShelvedModel:
    name: str
    fingerprint: str
    digest: str  # Unlike the fingerprint, this covers node names too.
    input_names: tuple[str, ...]
    files: tuple[str, ...]

    def load(self, shelf: Shelf) -> Model:
        model = load_model(shelf.folder / self.files[0]).with_inputs(self.input_names)
        return replace(model, name=self.name)


@dataclass(frozen=True)
class ShelvedData:
    files: tuple[str, ...]  # One for each batch.
    samples: int
    batch_size: int | None

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.files, self.batch_size)).encode()).hexdigest()

    def open(self, shelf: Shelf, specs: Sequence[TensorSpec]) -> Recording:
        source = BatchSource(
            lambda: map(shelf.read_batch, self.files), self.batch_size, repeatable=True
        )
        return Recording(Stream(source), specs)


@dataclass(frozen=True)
class Subject:
    model: ShelvedModel
    draws: Mapping[Draw, ShelvedData]
    evaluation: ShelvedData


def shelve(
    shelf: Shelf, sources: Mapping[str, Source], draws: Sequence[Draw], limit: int | None
) -> dict[str, Subject]:
    streams = [id(each) for s in sources.values() for each in s[1:] if isinstance(each, Iterator)]
    if len(set(streams)) < len(streams):
        raise DataError(
            "an iterator can be read only once, so it cannot serve two models, or as both "
            "calibration_data and data; give a list or a loader"
        )
    subjects = {}
    for name, source in sources.items():
        with load_and_record(source.model, source.calibration_data, None) as (model, pool):
            drawn = _draw(shelf, name, pool, model.inputs, draws)
        data = refuse_feeding_defaults(model, source.data)
        with record(data, model.inputs, limit=limit) as recording:
            evaluation = _whole(shelf, recording)
        subjects[name] = Subject(_shelve_model(shelf, name, model), drawn, evaluation)
    return subjects


def _shelve_model(shelf: Shelf, name: str, model: Model) -> ShelvedModel:
    source = model.source
    parts = model.fingerprint, model.inputs, [node.name for node in source.graph]
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()
    graph = f"{digest}.onnx"
    with shelf.writing(graph) as path:
        write_onnx(source, path)
    files = tuple(filter(shelf.has, (graph, f"{graph}.data")))
    names = tuple(spec.name for spec in model.inputs)
    return ShelvedModel(name, model.fingerprint, digest, names, files)


def _whole(shelf: Shelf, recording: Recording) -> ShelvedData:
    files = tuple(map(shelf.put_batch, recording))
    return ShelvedData(
        files, int(recording.num_samples), recording.batch_size and int(recording.batch_size)
    )


def _draw(
    shelf: Shelf, name: str, pool: Recording, specs: Sequence[TensorSpec], draws: Sequence[Draw]
) -> dict[Draw, ShelvedData]:
    """Shelve each draw: the first samples of the pool shuffled by its seed, so draws nest."""
    most = max(draw.samples or 0 for draw in draws)
    if most > pool.num_samples:
        raise DataError(
            f"samples has {most}, but the calibration data of {name} has only {pool.num_samples}"
        )
    # Without a batch size, axis 0 may be the steps of a sequence, which must stay together.
    size = pool.batch_size and int(pool.batch_size)
    total = pool.num_samples if pool.batched else pool.num_batches
    orders = {seed: np.random.default_rng(seed).permutation(total)[:most] for _, seed in draws}
    wanted = {int(index) for order in orders.values() for index in order}
    units = enumerate(rebatch(pool, 1, specs) if size else pool) if most else ()
    files = {i: shelf.put_batch(replace(unit, labels=None)) for i, unit in units if i in wanted}

    def drawn(count: int, seed: int) -> ShelvedData:
        batches = first_samples((shelf.read_batch(files[i]) for i in orders[seed]), count, specs)
        regrouped = rebatch(batches, size, specs) if size else batches
        return ShelvedData(tuple(map(shelf.put_batch, regrouped)), count, size)

    shelved = {draw: drawn(draw.samples, draw.seed) for draw in draws if draw.samples}
    if len(shelved) < len(draws):
        return dict.fromkeys(draws, _whole(shelf, pool)) | shelved
    return shelved
