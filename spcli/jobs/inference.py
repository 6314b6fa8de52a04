"""Running a model on one input, and writing down all that a later comparison will need."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from spcli.api import Model
from spcli.engine import Outcome
from spcli.errors import SpcliError, located
from spcli.formats.results import INPUT, Results, write_results
from spcli.formats.writers import write_cloud
from spcli.jobs.inputs import Input
from spcli.jobs.labelling import Labelling
from spcli.model.weights import weights_hash


def model_facts(model: Model) -> dict[str, Any]:
    path = model._weights_path
    return {
        "device": model.device,
        "precision": model._precision,
        "weights": {
            "path": path and str(path),
            "seed": model._seed if model.seeded else None,
            **(model._reading.facts() if model._reading else {}),
        },
    }


def infer(
    model: Model, given: Input, taps: Sequence[str], output: Path | None, labelling: Labelling
) -> Outcome:
    if output is not None and output.suffix.lower() != ".npz":
        with located(given.source.name):
            if given.original is None or given.voxels is None:
                raise SpcliError(f"it is a tensor, with no points to write to {output}")
            outcome = model._execute(given.tensor, labelling.tensors)
            labelled = labelling.apply(given.original, given.voxels, outcome.tensors, output)
        write_cloud(output, labelled)
        return replace(outcome, tensors={name: outcome.tensors[name] for name in labelling.tensors})
    # The point-to-voxel map refers to the rows of `input`, so the two are stored together.
    taps = [*taps, INPUT] if given.point_voxel is not None else taps
    with located(given.source.name):
        outcome = model._execute(given.tensor, taps)
    if output is not None:
        meta = given.meta() | model_facts(model)
        meta["weights"]["sha256"] = weights_hash(model._prepare(given.tensor)[1].weights)
        meta["config"] = model._config.resolved()
        meta["layers"] = [layer.name for layer in model._config.layers]
        write_results(output, Results(outcome.tensors, given.point_voxel, meta))
    return outcome
