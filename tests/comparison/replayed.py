"""Judging outputs that are made up, with no model and no backend."""

from contextlib import closing

import numpy as np

from calib.comparison.entry import Entry
from calib.comparison.limits import Limits
from calib.comparison.records import Row
from calib.comparison.reference import Reference
from calib.comparison.samples import Samples
from calib.comparison.tasks.lookup import task_if_given
from calib.data import as_loader, record
from calib.data.spool import Spool
from calib.signature import TensorSpec


def replayed(inputs, wanted, got, task=None, labels=None, batch=3, watch=None):
    """The reference and the judged row. The first three are dicts of arrays for all samples."""
    inputs = inputs | {"index": np.arange(len(next(iter(wanted.values()))))}
    specs = [TensorSpec(name, x.dtype, ("N", *x.shape[1:])) for name, x in inputs.items()]

    def runner(outputs):
        return lambda arrays: [output[arrays[-1]] for output in outputs.values()]

    data = as_loader(inputs, labels=labels, batch_size=batch)
    with record(data, specs) as recording, closing(Spool(bounded=True)) as spool:
        samples = Samples(recording, specs, specs, batch, {})
        reference = Reference(runner(wanted), samples, spool, [*wanted], None, task_if_given(task))
        entry = Entry(Row("any", "int8"))
        entry.add_scores(reference.score(runner(got), "any", watch), reference.scores)
    return reference, Limits().gate(reference).judge(entry.row)
