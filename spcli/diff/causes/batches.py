"""Faults in which a sample's result depends on the rest of its batch."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from spcli.data.rows import site_keys
from spcli.data.tensor import SparseTensor, trusted_tensor
from spcli.diff.causes.evidence import Candidate, Evidence, Hypothesis
from spcli.diff.difference import Difference
from spcli.diff.replay import Replay, layer_groups
from spcli.diff.variants import place_of
from spcli.errors import SpcliError

_MOST_LEAKING_VALUES = 1 << 27


def norms_in_training(replay: Replay, side: str) -> Iterator[Candidate]:
    norms = [node for node in replay.segment.nodes if "running_mean" in node.parameters]
    alone = replay.batch_statistics(are_used=False) if len(norms) > 1 else {}
    for names in ([node.name for node in group] for group in layer_groups(norms, len(norms))):
        statistics = replay.batch_statistics(are_used=True) if len(names) == len(norms) else alone
        changed = {key: v for key, v in statistics.items() if key.rpartition(".")[0] in names}
        fix = f"{side} uses the batch's own mean and variance {place_of(names)}: call model.eval()."
        yield Candidate({"norm_training": fix}, replay.with_weights(changed), names)


def batch_leak(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    """Neighbours are looked up without regard to their sample."""
    windowed = [node.sources[0] for node in replay.segment.nodes if node.geometry]
    sources = [name for name in windowed if name in replay.inputs] or replay.segment.sources
    if not windowed or not any(_is_batch(replay.inputs[name]) for name in sources):
        return
    # Which sample wins a lookup may differ from row to row, so each row may match another way.
    closest = evidence.expected
    for merge in ("sum", "first", "last", "own first", "own last"):
        mixed = replay.with_inputs({name: _mixed(replay.inputs[name], merge) for name in sources})
        try:
            leaked = evidence.at_sites(mixed.run())
        except SpcliError:
            return  # A concat or a multiply no longer has equal sites.
        errors = [Difference(side, evidence.found).error.max(axis=1) for side in (closest, leaked)]
        closest = np.where((errors[1] < errors[0])[:, None], leaked, closest)
    fix = f"{evidence.side} reads voxels of other samples in the batch: run each by itself there."
    yield Hypothesis({"batch_leak": fix}, replace(evidence, expected=closest))


def _is_batch(tensor: SparseTensor) -> bool:
    """Whether there are several samples, and few enough sites to give each sample all."""
    samples = len(np.unique(tensor.coords[:, 0]))
    return 1 < samples <= _MOST_LEAKING_VALUES // max(1, tensor.features.size)


def _mixed(tensor: SparseTensor, merge: str) -> SparseTensor:
    """Each sample with every sample's sites. `merge` decides the values where they coincide."""
    positions = tensor.coords[:, 1:]
    _, first, place = np.unique(site_keys(positions), return_index=True, return_inverse=True)
    merged = tensor.features[first]
    if merge == "sum":
        merged[:] = 0
        np.add.at(merged, place, tensor.features)
    elif merge.endswith("last"):
        merged[place] = tensor.features
    samples, sample = np.unique(tensor.coords[:, 0], return_inverse=True)
    values = np.tile(merged, (len(samples), 1))
    if merge.startswith("own"):
        values[sample * len(first) + place] = tensor.features
    coords = np.column_stack(
        [np.repeat(samples, len(first)), np.tile(positions[first], (len(samples), 1))]
    )
    return trusted_tensor(coords, values, tensor.shape, tensor.stride, tensor.offset)
