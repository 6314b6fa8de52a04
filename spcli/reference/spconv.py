"""The user's installed spconv as an oracle. Torch computes the layers that are not sparse."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcli.data.tensor import INT32_MAX, Array
from spcli.errors import SpcliError, option
from spcli.ops.layer import Layer
from spcli.reference.dense import Oracle
from spcli.reference.values import Exact, ExactWeights
from spcli.reference.window import Window

_KEY = "undone"


class SpconvOracle(Oracle):
    dtype = np.float32

    def __init__(self, layers: Sequence[Layer], device: str | None = None) -> None:
        """`device` is `cpu` or `cuda`. By default it is the one that spconv was built for."""
        super().__init__(layers)
        for layer in layers:
            has_groups = (getattr(layer, "groups", None) or 1) > 1
            if has_groups or np.ndim(getattr(layer, "kernel", 0)) == 2:
                lacked = "groups" if has_groups else "a list of offsets"
                raise SpcliError(
                    f"the layer '{layer.name}' has {lacked}, which spconv lacks",
                    f"Try {option('against', 'dense')}.",
                )
        # Each spconv tensor makes torch log a remark on a function that spconv calls.
        logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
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
            raise SpcliError(
                f"spconv cannot run on cuda:0: {cause}", f"Try {option('against', 'spconv:cpu')}."
            )
        if CPU_ONLY_BUILD:  # Its backward pass asks for a CUDA stream even so.
            spconv.pytorch.ops.get_current_stream = lambda: 0
        self.name = f"spconv {spconv.__version__} on {device}"
        self._library, self._device = spconv.pytorch, device

    def touched(self, coords: Array, window: Window) -> Array:
        if len(coords) == 0:
            return coords
        frame = _Frame(coords, window)
        return frame.leave(self._ones_through(_regular(window), frame.enter(coords), frame, window))

    def convolve(self, x: Exact, target: Array, window: Window, weights: ExactWeights) -> Tensor:
        return self._convolve(_regular(window), x, target, window, weights)

    def convolve_in_place(self, x: Exact, window: Window, weights: ExactWeights) -> Tensor:
        # spconv has no even submanifold kernel, but a regular one reaches those sites too.
        kind = "SubMConv" if window.volume % 2 else _regular(window)
        return self._convolve(kind, x, x.coords, window, weights)

    def convolve_back(self, x: Exact, fine: Array, window: Window, weights: ExactWeights) -> Tensor:
        kind = "SparseInverseConv" if window.volume > 1 else _regular(window)
        return self._convolve(kind, x, fine, window, weights)

    def pool(self, x: Exact, target: Array, window: Window, reduce: str) -> Tensor:
        if len(x.coords) == 0:
            return x.values
        if reduce == "mean" and self._device == "cpu":
            raise SpcliError("spconv has no average pool on the CPU")
        kind = "SparseMaxPool" if reduce == "max" else "SparseAvgPool"
        make = self._module_type(kind, x.axes)
        return self._apply(
            make(window.kernel, window.stride, 0, window.dilation), x, target, window
        )

    def _convolve(
        self, kind: str, x: Exact, target: Array, window: Window, weights: ExactWeights
    ) -> Tensor:
        weight = weights["weight"]
        if len(x.coords) == 0 or len(target) == 0:
            sums = x.values.new_zeros(len(target), len(weight))
        elif kind == "SparseInverseConv":
            sums = self._undo(x, target, window, weight)
        else:
            sums = self._apply(self._convolution(kind, window, weight), x, target, window)
        return sums.add(weights.get("bias", 0.0))

    def _convolution(self, kind: str, window: Window, weight: Tensor) -> Any:
        """Without padding, which the frame accounts for."""
        make = self._module_type(kind, len(window.kernel))
        steps = {"stride": window.stride, "dilation": window.dilation}
        steps = {} if kind == "SparseInverseConv" else steps
        module = make(
            weight.shape[1], len(weight), window.kernel, bias=False, indice_key=_KEY, **steps
        )
        # spconv reads a 1x1 kernel's memory as [in, out], whatever its shape says.
        stored = weight.flatten(1).T if module.conv1x1 else weight.movedim(1, -1)
        shape = module.weight.shape
        del module.weight  # A plain tensor in its place lets gradients through.
        module.weight = stored.reshape(shape).contiguous().to(self._device)
        return module.train(weight.requires_grad)

    def _module_type(self, kind: str, axes: int) -> Any:
        if not hasattr(self._library, name := f"{kind}{axes}d"):
            raise SpcliError(f"spconv has no {name}")
        return getattr(self._library, name)

    def _call(self, module: Any, tensor: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return module(tensor)
        except (RuntimeError, ValueError, AssertionError, NotImplementedError) as error:
            raise SpcliError(f"spconv failed: {str(error).strip()[:300]}") from None

    def _tensor(self, coords: Array, features: Tensor, frame: "_Frame") -> Any:
        indices = torch.from_numpy(np.ascontiguousarray(coords, np.int32)).to(self._device)
        values = features.to(self._device).contiguous()
        return self._library.SparseConvTensor(values, indices, frame.shape, len(frame.samples))

    def _ones_through(self, kind: str, coords: Array, frame: "_Frame", window: Window) -> Any:
        module = self._convolution(kind, window, torch.ones(1, 1, *window.kernel))
        return self._call(module, self._tensor(coords, torch.ones(len(coords), 1), frame))

    def _apply(self, module: Any, x: Exact, target: Array, window: Window) -> Tensor:
        frame = _Frame(x.coords, window)
        result = self._call(module, self._tensor(frame.enter(x.coords), x.values, frame))
        reached = x.coords if module.subm else frame.leave(result)
        return Exact(reached, result.features.cpu(), None).at(target)

    def _undo(self, x: Exact, fine: Array, window: Window, weight: Tensor) -> Tensor:
        """spconv inverts a layer that has run, so run one first."""
        forward = replace(window, transposed=False)
        frame = _Frame(fine, forward)
        coarse = self._ones_through("SparseConv", frame.enter(fine), frame, forward)
        features = x.at(frame.leave(coarse)).to(self._device)
        module = self._convolution("SparseInverseConv", forward, weight)
        result: Tensor = self._call(module, coarse.replace_feature(features)).features.cpu()
        return result


def _regular(window: Window) -> str:
    return "SparseConvTranspose" if window.transposed else "SparseConv"


class _Frame:
    """spconv needs a grid that starts at zero. This one holds every output, with no padding."""

    def __init__(self, sites: Array, window: Window) -> None:
        stride, padding, reach = map(np.array, (window.stride, window.padding, window.span))
        low, high = sites[:, 1:].min(axis=0), sites[:, 1:].max(axis=0)
        self.samples = np.unique(sites[:, 0])
        if window.transposed:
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
