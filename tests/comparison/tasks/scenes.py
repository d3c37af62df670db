"""Made-up outputs for numbered images, so that the right figures and verdicts are known."""

from contextlib import closing, contextmanager

import numpy as np

import calib
from calib.comparison.entry import Entry
from calib.comparison.limits import Limits
from calib.comparison.records import Row
from calib.comparison.reference import Reference
from calib.comparison.samples import Samples
from calib.data import as_loader, record
from calib.data.spool import Spool
from calib.signature import TensorSpec

HEIGHT, WIDTH = 32, 48
SPECS = [TensorSpec("x", np.dtype("float32"), ("N", 3, HEIGHT, WIDTH))]
CLASSES = 6


def runner(outputs):
    """Each output has an item for each image. In a list, they have no batch axis."""

    def run(inputs):
        images = inputs[0][:, 0, 0, 0].astype(int)
        return [x[images[0]] if isinstance(x, list) else x[images] for x in outputs.values()]

    return run


@contextmanager
def referenced(wanted, labels=None, task=None):
    first = next(iter(wanted.values()))
    size = 1 if isinstance(first, list) else 4
    numbers = np.arange(len(first), dtype=np.float32).reshape(-1, 1, 1, 1)
    images = np.broadcast_to(numbers, (len(first), 3, HEIGHT, WIDTH))
    data = as_loader(images, labels=labels, batch_size=size)
    with record(data, SPECS) as recording, closing(Spool(bounded=True)) as spool:
        samples = Samples(recording, SPECS, SPECS, size, {})
        yield Reference(
            runner(wanted), samples, spool, list(wanted), None, task and calib.task(task)
        )


def judged(wanted, got, labels=None, task=None):
    with referenced(wanted, labels, task) as reference:
        entry = Entry(Row("any", "int8"))
        entry.add_scores(reference.score(runner(got), "any"), reference.scores)
        return Limits().gate(reference).judge(entry.row)


def chosen(wanted, labels=None):
    with referenced(wanted, labels) as reference:
        return reference.task_name


def worst(wanted, got, labels=None):
    """The number of the most harmed image, and its view."""
    seen = []

    def watch(step, harms, examiner):
        seen.extend((harm, examiner.view(step, sample)) for sample, harm in enumerate(harms))

    with referenced(wanted, labels) as reference:
        reference.score(runner(got), "any", watch)
    harmed = [image for image, (harm, _) in enumerate(seen) if harm > 1e-6]
    return harmed, max(seen, key=lambda each: each[0])[1]


def scenes(count, seed=0):
    """Three objects in each image, side by side: their corners and their classes."""
    random = np.random.default_rng(seed)
    top_left = random.uniform(0, 4, (count, 3, 2)) + np.array([[0, 1], [16, 14], [32, 6]])
    boxes = np.concatenate([top_left, top_left + random.uniform(8, 12, (count, 3, 2))], axis=2)
    return boxes, random.integers(CLASSES, size=(count, 3))


def targets(boxes, classes):
    return [{"boxes": b, "labels": c} for b, c in zip(boxes, classes, strict=True)]


def rows(boxes, classes, scores=(0.9, 0.8, 0.7)):
    """An end-to-end output, padded with zeros."""
    result = np.zeros((len(boxes), 8, 6), np.float32)
    result[:, :3, :4], result[:, :3, 4], result[:, :3, 5] = boxes, scores, classes
    return {"y": result}
