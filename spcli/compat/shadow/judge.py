"""Judging one call of a real library's layer, and finding faults that need further calls."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from spcli.compat.adapter import ShadowAdapter, SparseLayer
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.rows import Rows
from spcli.data.tensor import Array, SparseTensor, group_rows, trusted_tensor, unique_rows
from spcli.diff.judge import judge_layer, judge_tensors
from spcli.diff.report import Finding
from spcli.ops import make_layer
from spcli.ops.layer import INPUT, Node


@dataclass(frozen=True)
class Call:
    adapter: ShadowAdapter
    module: Any
    layer: SparseLayer
    input: Any  # The library's own sparse tensors.
    result: Any

    @property
    def precision(self) -> Precision:
        features = self.adapter.features(self.input), self.adapter.features(self.result)
        device = features[0].device.type
        types = {values.dtype for values in features}
        if torch.is_autocast_enabled(device):
            types.add(torch.get_autocast_dtype(device))
        if torch.bfloat16 in types:
            return Precision.BF16
        if torch.float16 in types:
            return Precision.FP16
        if device != "cuda":
            return Precision.FP32
        allows_tf32 = self.adapter.allows_tf32() or torch.backends.cuda.matmul.allow_tf32
        return Precision.TF32 if allows_tf32 else Precision.FP32

    def again(self, sample: int | None = None) -> "Call":
        """Repeat the call on copies, so that the script notices nothing. `sample` runs alone."""
        module = copy.copy(self.module)
        buffers = vars(module)["_buffers"].items()
        vars(module)["_buffers"] = {k: v if v is None else v.clone() for k, v in buffers}
        # Kernel maps are built anew where they can be, which exposes a stale one.
        input = self.adapter.copy(self.input, sample, keep_maps=self.layer.is_inverse)
        device = self.adapter.features(input).device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return replace(self, input=input, result=module.forward(input))


def _as_our_layer(
    name: str, call: Call, rows: Rows
) -> tuple[Node, dict[str, Array], list[SparseTensor]]:
    """The call's layer, weights and inputs, with the library's intended quirks.

    Of rows that share a site, the first counts.
    """
    layer, first = call.layer, group_rows(rows.coords)[0]
    sites, features = rows.coords[first], rows.values[first]
    if layer.starts_from_zero:
        features = np.maximum(features, 0)
    settings, weights = layer.settings, {}
    if layer.weight is not None:
        out_channels = getattr(call.module, "out_channels", rows.channels)
        settings = settings | {"out": out_channels, "bias": layer.bias is not None}
        weights = layer.native_weights(rows.channels, out_channels)
        weight = np.flip(weights["weight"], (2, 3, 4)) if layer.is_generative else weights["weight"]
        weights["weight"] = np.ascontiguousarray(weight)
    if (planned := call.adapter.output_sites(call.module, layer, call.input, sites)) is None:
        input = trusted_tensor(sites, features, rows.shape)
        return _bind(name, settings, input), weights, [input]
    # The library has decided the sites and the window, so they replace those of a plain layer.
    target, geometry = unique_rows(planned[0].astype(np.int32))[0], planned[1]
    zeros = np.zeros((len(target), 1), np.float32)
    inputs = [trusted_tensor(sites, features), trusted_tensor(target, zeros)]
    kept = {key: settings[key] for key in settings.keys() & {"kernel", "out", "bias", "groups"}}
    node = _bind(name, kept | {"op": "subm_conv" if weights else settings["op"]}, inputs[0])
    return replace(node, geometry=geometry, site_rule=None, sites_of="sites"), weights, inputs


def _bind(name: str, settings: dict[str, Any], input: SparseTensor) -> Node:
    layer = make_layer(settings["op"], name if name != INPUT else "layer", [INPUT], **settings)
    return layer.bind((TensorSpec.of(input),), {})


def _is_consistent(rows: Rows) -> bool:
    return rows.values.ndim == 2 and len(rows.coords) == len(rows.values)


# With one of these causes, a sample that is right when alone says nothing about batches.
_EXPLAINED = {"not_repeatable", "row_count", "duplicate_sites", "outside_shape", "not_contiguous"}


def judge_call(name: str, call: Call) -> Finding:
    input, result = call.adapter.rows(call.input), call.adapter.rows(call.result)
    for role, tensor in (("input", input), ("output", result)):
        if not _is_consistent(tensor):
            fix = (
                f"The layer's {role} has {len(tensor.coords):,} coordinates, and features of shape "
                f"{list(tensor.values.shape)}: look for a kernel map that is reused."
            )
            finding = Finding(name, sites_b=len(result.coords))
            _blame(finding, "row_count", fix)
            return finding
    node, weights, inputs = _as_our_layer(name, call, input)
    result = replace(result, stride=None)  # The layer is bound on its own, at stride 1.
    finding = judge_layer(name, node, weights, inputs, result, call.precision)
    finding.fixes.pop("row_order", None)  # Each library orders its rows differently.
    finding.reproduce = []  # A script has no config to override.
    if finding.differs:
        _blame_input(finding, call, input, len(input.coords) - len(inputs[0]))
    return finding


def _blame(finding: Finding, cause: str, fix: str) -> None:
    finding.verdict, finding.remarks = "mismatch", []
    finding.fixes[cause] = fix


def _blame_input(finding: Finding, call: Call, input: Rows, duplicates: int) -> None:
    for cause, fix in call.adapter.input_faults(call.input).items():
        _blame(finding, cause, fix)
    if duplicates:
        fix = f"{duplicates:,} rows of the input repeat another's site: merge them first."
        _blame(finding, "duplicate_sites", fix)
    if input.shape is not None:
        sites = input.coords[:, 1:]
        if outside := int(((sites < 0) | (sites >= input.shape)).any(axis=1).sum()):
            fix = (
                f"{outside:,} sites of the input lie outside spatial_shape={list(input.shape)}, "
                "where spconv loses or confuses neighbours: give a shape that holds them."
            )
            _blame(finding, "outside_shape", fix)


def _results_differ(call: Call, repeated: Call) -> bool:
    a, b = call.adapter.rows(call.result), call.adapter.rows(repeated.result)
    if np.array_equal(a.coords, b.coords) and np.array_equal(a.values, b.values, True):
        return False
    if not (_is_consistent(a) and _is_consistent(b)):
        return True
    return judge_tensors("", a, b, call.precision).differs


def with_second_call(finding: Finding, call: Call) -> Finding:
    """The finding after the same call is repeated, which exposes a race or a stale cache."""
    repeated = call.again()
    second = judge_call(finding.name, repeated)
    worse = second if second.differs and not finding.differs else finding
    if worse.differs and _results_differ(call, repeated):
        fix = "A second call on the same input gave other rows, as a race or a stale cache would."
        _blame(worse, "not_repeatable", f"{fix} {call.adapter.advice_on_races(call.input)}".strip())
    return worse


def with_sample_alone(finding: Finding, call: Call) -> Finding:
    """The finding after the batch's last sample is run alone.

    An engine that ignores the batch index is often right on the first sample.
    """
    samples = np.unique(call.adapter.rows(call.result).coords[:, 0])
    if len(samples) < 2 or call.layer.is_inverse or not _EXPLAINED.isdisjoint(finding.causes):
        return finding
    call_alone = call.again(int(samples[-1]))
    alone = judge_call(finding.name, call_alone)
    if alone.differs == finding.differs:
        return finding
    worse = with_second_call(alone, call_alone) if alone.differs else finding
    if _EXPLAINED.isdisjoint(worse.causes):
        fix = "A sample's result in this batch differs from its result alone: use batches of one."
        _blame(worse, "batch_leak", fix)
    return worse
