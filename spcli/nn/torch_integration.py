"""What it takes to fit in with torch's hooks, its compiler and its half-precision types."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.modules import module as torch_modules

from spcli.errors import SpcliError

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)

# Torch has no public way to ask for a module's hooks.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch_modules, f"_global{name}") for name in _HOOKS]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_observed(module: torch.nn.Module) -> bool:
    """Whether anything could notice if this module's work were done without calling it."""
    state = vars(module)
    return "forward" in state or any(_GLOBAL_HOOKS) or any(state[name] for name in _HOOKS)


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Torch's own table, which also takes names that are attributes, such as `train`."""
    children: dict[str, torch.nn.Module] = vars(module)["_modules"]
    return children


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `torch.compiler.disable`, but without importing the compiler, which takes seconds."""

    uncompiled: Callable[Arguments, Result] = _disable_dynamo(function)

    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        chosen = uncompiled if torch.compiler.is_compiling() else function
        return chosen(*arguments, **keywords)

    # The compiler counts its attempts for each code object, and warns when there are many.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def check_floats(name: str, values: Tensor, device: torch.device) -> None:
    if values.dtype not in FLOAT_TYPES or values.device != device:
        raise SpcliError(
            f"{name} is {values.dtype} on {values.device}, and must be float32, float16 or "
            f"bfloat16 on {device}"
        )
