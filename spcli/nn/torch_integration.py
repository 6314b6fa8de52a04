"""Working with torch's hooks, compiler, tracers and half-precision types."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled
from torch._C import _is_tracing as _is_jit_tracing
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.fx import _symbolic_trace as fx_tracer
from torch.nn.modules import module as torch_modules
from torch.utils._pytree import tree_leaves

from spcli.errors import SpcliError

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)

# Torch has no public way to ask for a module's hooks.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch_modules, f"_global{name}") for name in _HOOKS]
_hooks_in = operator.itemgetter(*_HOOKS)
_INSTANCE_OVERRIDES = ("forward", "_call_impl", "_compiled_call_impl")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def unpatched(owner: object, name: str) -> Any:
    """One of torch's Python functions, or None if a script has already replaced it."""
    function = getattr(owner, name)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function if home.startswith("torch.nn.") else None


_MODULE_CALL = unpatched(torch.nn.Module, "__call__")
_MODULE_CALL_IMPL = unpatched(torch.nn.Module, "_call_impl")


def only_runs(module: torch.nn.Module, forward: object) -> bool:
    """Whether calling the module would run the function `forward` and nothing else.

    Every fused path must ask this before it does a module's work without calling the module.
    """
    kind = type(module)
    return (
        kind.forward is forward
        and kind.__call__ is _MODULE_CALL
        and kind._call_impl is _MODULE_CALL_IMPL  # noqa: SLF001
        and _is_untouched(module)
    )


def _is_untouched(module: torch.nn.Module) -> bool:
    """Whether the instance has no hooks and no methods of its own."""
    state = vars(module)
    return state.keys().isdisjoint(_INSTANCE_OVERRIDES) and not (
        any(_GLOBAL_HOOKS) or any(_hooks_in(state))
    )


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Torch's table of children. Unlike `add_module`, it takes names such as `train`."""
    children: dict[str, torch.nn.Module] = vars(module)["_modules"]
    return children


def keep_sparse_when_synchronized(norm: type, synchronized: type) -> None:
    """Make `convert_sync_batchnorm` replace a sparse `norm` by `synchronized`, not a dense one."""

    def on_registration(parent: torch.nn.Module, name: str, added: Any) -> None:
        replaced = children_of(parent).get(name)
        if isinstance(replaced, norm | synchronized) and type(added) is torch.nn.SyncBatchNorm:
            if "_layer" in vars(replaced):
                vars(added)["_layer"] = vars(replaced)["_layer"]
            added.__class__ = synchronized

    torch_modules.register_module_module_registration_hook(on_registration)


def eager(
    function: Callable[Arguments, Result], allow_tracing: bool = False
) -> Callable[Arguments, Result]:
    """Mark a function that computes outside torch: `torch.compile` breaks its graph around it.

    This is `torch.compiler.disable` without the import of the compiler, which takes seconds.
    Tracing and exporting are refused, since they would record the function's results as constants.
    """
    uncompiled: Callable[Arguments, Result] = _disable_dynamo(function)

    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if is_compiling():
            if _is_exporting():
                refuse_tracing("torch.export or torch.onnx.export")
            return uncompiled(*arguments, **keywords)
        if _is_jit_tracing() and not allow_tracing:
            refuse_tracing("torch.jit.trace or torch.onnx.export")
        if _is_fx_tracing() and not allow_tracing:
            refuse_tracing("torch.fx")
        # The compiler may give up on this frame, and still compile the frames that it calls.
        return (uncompiled if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    # The compiler counts its attempts for each code object, and warns when there are many.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def one_torch_call(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Show a function that computes in the core to a torch function mode, such as `capture`'s."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if _is_torch_function_mode_enabled():
            return torch.overrides.handle_torch_function(call, (), *arguments, **keywords)
        return function(*arguments, **keywords)

    return call


def fx_leaf(forward: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a module's `forward` as one that `torch.fx` records, and does not trace into."""

    @functools.wraps(forward)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not _is_fx_tracing() or (tracer := _tracer_of(arguments, keywords)) is None:
            return forward(*arguments, **keywords)
        module = arguments[0]
        if module is tracer.root:
            raise SpcliError("torch.fx cannot trace a sparse layer alone", "Put it in a module.")
        if type(module).forward is call and _is_untouched(module):
            path = tracer.path_of_module(module)
            return tracer.create_proxy("call_module", path, arguments[1:], keywords)
        # The graph already holds the work of its hooks and overrides, which must not run twice.
        return tracer.create_proxy("call_function", call, arguments, keywords)

    return call


def _is_fx_tracing() -> bool:
    return getattr(fx_tracer, "_is_fx_tracing_flag", False)


def _tracer_of(*values: Any) -> Any:
    """The tracer of the first `torch.fx` proxy among nested values, or None."""
    return next((each.tracer for each in tree_leaves(values) if isinstance(each, Proxy)), None)


class FxConstructible:
    """A base for sparse tensors: `torch.fx` records their construction from proxies."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if _is_fx_tracing() and (tracer := _tracer_of(arguments, keywords)) is not None:
            return tracer.create_proxy("call_function", cls, arguments, keywords)
        return object.__new__(cls)


# Before torch 2.7 an export looks like a compilation, and fails at the graph break instead.
_is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", bool)


def refuse_tracing(tool: str) -> NoReturn:
    # A strict export traces this function too, and can only follow a built-in exception.
    raise (NotImplementedError if torch.compiler.is_dynamo_compiling() else SpcliError)(
        f"{tool} is not supported by spcli's sparse layers: they compute outside torch, so the "
        "graph would hold this input's results as constants",
        "Trace only the dense part of the model. spcli.capture writes the sparse part as a config.",
    )


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which a call that bypasses autograd would drop."""
    return forward_ad._current_level >= 0  # noqa: SLF001


def check_floats(name: str, values: Tensor, device: torch.device) -> None:
    if values.dtype not in FLOAT_TYPES or values.device != device:
        raise SpcliError(
            f"{name} is {values.dtype} on {values.device}, and must be float32, float16 or "
            f"bfloat16 on {device}"
        )
