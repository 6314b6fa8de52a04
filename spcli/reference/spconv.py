"""The user's installed spconv. As in its users' models, torch does all but the sparse layers."""

import logging
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcli.backends.protocol import Epilogue, Stages
from spcli.config import schema
from spcli.data.geometry import Geometry
from spcli.data.tensor import INT32_MAX, Array, Shape, unique_rows
from spcli.errors import SpcliError
from spcli.graph.binding import Node
from spcli.reference.dense import DenseBackend, Window, finish

_KEY = "undone"


class SpconvBackend(DenseBackend):
    _dtype = np.float32

    def __init__(self, device: str | None = None) -> None:
        """`device` is `cpu` or `cuda`. By default it is the one that spconv was built for."""
        super().__init__()
        # Each spconv tensor makes torch log a remark on a function that spconv calls.
        logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"):
                import spconv.pytorch
                from spconv.cppconstants import CPU_ONLY_BUILD
        except ImportError as error:
            raise SpcliError(
                f"spconv is not available: {error}", "Install it with: pip install spconv"
            ) from None
        if tuple(map(int, spconv.__version__.split(".")[:2])) < (2, 2):
            raise SpcliError(f"spconv {spconv.__version__} is too old to run here; 2.2 is needed")
        device = device or ("cpu" if CPU_ONLY_BUILD else "cuda")
        if device not in ("cpu", "cuda"):
            raise SpcliError(f"there is no spconv:{device}", "Choose spconv:cpu or spconv:cuda.")
        if device == "cuda" and (CPU_ONLY_BUILD or not torch.cuda.is_available()):
            cause = "it was built for the CPU" if CPU_ONLY_BUILD else "torch finds no GPU"
            raise SpcliError(f"spconv cannot run on cuda:0: {cause}", "Try --against spconv:cpu.")
        if CPU_ONLY_BUILD:  # Its backward pass asks for a CUDA stream even so.
            spconv.pytorch.ops.get_current_stream = lambda: 0
        self.name = f"spconv {spconv.__version__} on {device}"
        self._library, self._device = spconv.pytorch, device

    def bind_layer(self, node: Node, weights: Mapping[str, Any]) -> Any:
        loaded = super().bind_layer(node, weights)
        return (*loaded, node.layer) if isinstance(node.layer, schema.Weighted) else loaded

    def output_sites(self, sites: Array, geometry: Geometry, shape: Shape | None) -> Array:
        if len(sites) == 0:
            return sites
        kind = "SparseConvTranspose" if geometry.transposed else "SparseConv"
        frame = _Frame(sites, geometry)
        reached = frame.leave(self._ones_through(kind, frame.enter(sites), frame, geometry))
        if shape is not None:
            reached = reached[((reached[:, 1:] >= 0) & (reached[:, 1:] < shape)).all(axis=1)]
        return unique_rows(reached)[0]

    def convolve(self, features: Tensor, pairs: Window, layer: Any, epilogue: Epilogue) -> Stages:
        (weight, bias, settings), geometry = layer, pairs.geometry
        if isinstance(settings, schema.Linear):
            return super().convolve(features, pairs, (weight, bias), epilogue)
        if len(pairs.source) == 0 or len(pairs.target) == 0:
            return finish(features.new_zeros(len(pairs.target), len(weight)) + bias, epilogue)
        if isinstance(settings, schema.InverseConv) and geometry.taps > 1:
            sums = self._undo(features, pairs, weight)
        else:
            # spconv has no even submanifold kernel, but a regular one reaches those sites too.
            submanifold = isinstance(settings, schema.SubmConv) and geometry.taps % 2 == 1
            kind = "SparseConvTranspose" if geometry.transposed else "SparseConv"
            module = self._convolution("SubMConv" if submanifold else kind, geometry, weight)
            sums = self._apply(module, features, pairs)
        return finish(sums + bias, epilogue)

    def pool(self, features: Tensor, pairs: Window, reduce: str) -> Tensor:
        if reduce == "sum" or len(pairs.source) == 0:  # A sum only lines rows up, for an add.
            return super().pool(features, pairs, reduce)
        if reduce == "mean" and self._device == "cpu":
            raise SpcliError("spconv has no average pool on the CPU")
        geometry, kind = pairs.geometry, "SparseMaxPool" if reduce == "max" else "SparseAvgPool"
        make = getattr(self._library, f"{kind}{len(geometry.kernel)}d")
        module = make(geometry.kernel, geometry.stride, 0, geometry.dilation)
        return self._apply(module, features, pairs)

    def _convolution(self, kind: str, geometry: Geometry, weight: Tensor) -> Any:
        """Without padding, which the frame accounts for."""
        make = getattr(self._library, f"{kind}{len(geometry.kernel)}d")
        steps = {"stride": geometry.stride, "dilation": geometry.dilation}
        steps = {} if kind == "SparseInverseConv" else steps
        module = make(
            weight.shape[1], len(weight), geometry.kernel, bias=False, indice_key=_KEY, **steps
        )
        # spconv reads a 1x1 kernel's memory as [in, out], whatever its shape says.
        stored = weight.flatten(1).T if module.conv1x1 else weight.movedim(1, -1)
        shape = module.weight.shape
        del module.weight  # A plain tensor in its place lets gradients through.
        module.weight = stored.reshape(shape).contiguous().to(self._device)
        return module.train(weight.requires_grad)

    def _call(self, module: Any, given: Any) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return module(given)
        except (RuntimeError, ValueError, AssertionError, NotImplementedError) as error:
            raise SpcliError(f"spconv failed: {str(error).strip()[:300]}") from None

    def _tensor(self, coords: Array, features: Tensor, frame: "_Frame") -> Any:
        indices = torch.from_numpy(np.ascontiguousarray(coords, np.int32)).to(self._device)
        values = features.to(self._device).contiguous()
        return self._library.SparseConvTensor(values, indices, frame.shape, len(frame.samples))

    def _ones_through(self, kind: str, coords: Array, frame: "_Frame", geometry: Geometry) -> Any:
        module = self._convolution(kind, geometry, torch.ones(1, 1, *geometry.kernel))
        return self._call(module, self._tensor(coords, torch.ones(len(coords), 1), frame))

    def _apply(self, module: Any, features: Tensor, pairs: Window) -> Tensor:
        frame = _Frame(pairs.source, pairs.geometry)
        result = self._call(module, self._tensor(frame.enter(pairs.source), features, frame))
        reached = pairs.source if module.subm else frame.leave(result)
        return _gather(result.features.cpu(), reached, pairs.target)

    def _undo(self, features: Tensor, pairs: Window, weight: Tensor) -> Tensor:
        """spconv inverts a layer that has run, so run one first."""
        forward = replace(pairs.geometry, transposed=False)
        frame = _Frame(pairs.target, forward)
        coarse = self._ones_through("SparseConv", frame.enter(pairs.target), frame, forward)
        given = _gather(features, pairs.source, frame.leave(coarse)).to(self._device)
        module = self._convolution("SparseInverseConv", forward, weight)
        result: Tensor = self._call(module, coarse.replace_feature(given)).features.cpu()
        return result


class _Frame:
    """spconv needs a grid that starts at zero. This one holds every output, with no padding."""

    def __init__(self, sites: Array, geometry: Geometry) -> None:
        stride, padding, reach = map(np.array, (geometry.stride, geometry.padding, geometry.reach))
        low, high = sites[:, 1:].min(axis=0), sites[:, 1:].max(axis=0)
        self.samples = np.unique(sites[:, 0])
        if geometry.transposed:
            self._before, self._after = low.astype(np.int64), low * stride - padding
        else:
            self._after = (low + padding - reach) // stride
            self._before = self._after * stride - padding
        self.shape = (high - self._before + reach + 1).tolist()
        if max(self.shape) * stride.max() > INT32_MAX or math.prod(self.shape) >= 2**62:
            raise SpcliError("the grid is too large for spconv")

    def enter(self, sites: Array) -> Array:
        return np.column_stack(
            [np.searchsorted(self.samples, sites[:, 0]), sites[:, 1:] - self._before]
        )

    def leave(self, result: Any) -> Array:
        indices = result.indices.cpu().numpy()
        moved = np.column_stack([self.samples[indices[:, 0]], indices[:, 1:] + self._after])
        return moved.astype(np.int32)


def _gather(features: Tensor, sites: Array, wanted: Array) -> Tensor:
    """The rows at the wanted sites, and zeros where there is none."""
    both, place = unique_rows(np.concatenate([sites, wanted]))
    table = features.new_zeros(len(both), features.shape[1])
    table[torch.from_numpy(place[: len(sites)])] = features
    return table[torch.from_numpy(place[len(sites) :])]
