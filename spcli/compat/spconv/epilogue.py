"""Turning the torch modules after a convolution into its `Epilogue`, so that they run fused."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack as _count_dispatch_modes
from torch.nn import functional
from torch.overrides import has_torch_function

from spcli.backends.protocol import Activation, Epilogue
from spcli.data.precision import Precision
from spcli.nn.bridge import PRECISIONS, bridge_to
from spcli.nn.derivatives import NO_EPILOGUE, norm_of
from spcli.nn.torch_integration import only_runs, unpatched

EpilogueModules = tuple[Any, Any]  # A norm and an activation. Either may be None.
NO_MODULES: EpilogueModules = None, None


def _originals(**functions: str) -> dict[type, tuple[Any, str, Any]]:
    """For each class of `torch.nn`: its `forward`, and the name and value of what that calls."""
    kinds = {getattr(torch.nn, kind): name for kind, name in functions.items()}
    return {k: (unpatched(k, "forward"), n, unpatched(functional, n)) for k, n in kinds.items()}


_NORMS = _originals(BatchNorm1d="batch_norm", SyncBatchNorm="batch_norm")
_ACTIVATIONS = _originals(ReLU="relu", LeakyReLU="leaky_relu")


def take_epilogue(waiting: list[Any]) -> EpilogueModules:
    """Remove a norm and an activation from the front of the list, if they are torch's own."""
    return _take(waiting, _NORMS), _take(waiting, _ACTIVATIONS)


def _take(waiting: list[Any], originals: dict[type, tuple[Any, str, Any]]) -> Any:
    if not waiting or type(waiting[0]) not in originals:  # A subclass may compute anything.
        return None
    forward, name, function = originals[type(waiting[0])]
    is_original = only_runs(waiting[0], forward) and getattr(functional, name) is function
    return waiting.pop(0) if is_original else None


def call_unfused(modules: EpilogueModules, features: Tensor) -> Tensor:
    """As in spconv, the modules are not called on a tensor without rows."""
    for module in modules:
        if module is not None and features.shape[0]:
            features = module(features)
    return features


def as_epilogue(modules: EpilogueModules, features: Tensor, rows: int, channels: int) -> Epilogue:
    """The epilogue for a result of this size, or NO_EPILOGUE if the modules must be called."""
    norm_module, activation_module = modules
    if modules == NO_MODULES or not _can_fuse(modules, features, rows, channels):
        return NO_EPILOGUE
    norm = activation = None
    if norm_module is not None:
        norm = norm_of(norm_module)
        norm.rounds_as_torch = True  # So that fusing changes no bit of an inference.
    if isinstance(activation_module, torch.nn.LeakyReLU):
        activation = Activation("leaky_relu", (activation_module.negative_slope,))
    elif activation_module is not None:
        activation = Activation("relu")
    return Epilogue(norm, None, activation)


def _can_fuse(modules: EpilogueModules, features: Tensor, rows: int, channels: int) -> bool:
    norm, activation = modules
    # A tensor subclass or a torch mode expects to see each call.
    is_intercepted = has_torch_function((features,)) or _count_dispatch_modes()
    is_known = activation is None or type(activation) in _ACTIVATIONS
    if features.dtype not in PRECISIONS or is_intercepted or not is_known:
        return False
    if bridge_to(features.device).precision_for(features) is not Precision.FP32:
        # Apart from the convolution's own pass, torch's half-precision kernels are the faster.
        if torch.is_grad_enabled() or (norm is not None and norm.training):
            return False
    elif features.dtype is not torch.float32:
        return False
    if norm is None:
        return True
    if not _is_complete(norm, features, channels):
        return False
    if norm.training:  # Even without rows, other processes wait for a shared norm's sums.
        return rows > 0 or isinstance(norm, torch.nn.SyncBatchNorm)
    return not torch.is_grad_enabled()


def _is_complete(norm: Any, features: Tensor, channels: int) -> bool:
    expected, types = ((channels,), features.device), (features.dtype, torch.float32)
    state = norm.weight, norm.bias, norm.running_mean, norm.running_var
    return norm.track_running_stats and all(
        each is not None and (each.shape, each.device) == expected and each.dtype in types
        for each in state
    )
