"""`--device cpu`: patching torch so that whatever a script puts on CUDA stays on the CPU.

Only the functions that take a device are wrapped. A torch function mode would slow every call,
and would not reach other threads. The script is shown one GPU, while torch and spcli see none.
"""

import functools
import inspect
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from numbers import Integral
from types import ModuleType, SimpleNamespace
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._device import DeviceContext, _device_constructors

Function = Callable[..., Any]

_CPU = torch.device("cpu")

# The functions with a `device` keyword that torch's own list of constructors leaves out.
_MORE_CONSTRUCTORS = (
    "empty_like from_file full_like normal ones_like rand_like randint_like randn_like zeros_like"
)
_NEW_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"

# Autocast runs these in float32 on CUDA, but not on the CPU, where float16 would then overflow.
_FLOAT32_OPS = (
    "cosine_similarity cumprod cumsum exp expm1 group_norm layer_norm linalg_vector_norm log "
    "log10 log1p log2 log_softmax.int logsumexp pow.Tensor_Scalar pow.Tensor_Tensor reciprocal "
    "rsqrt softmax.int softplus sum sum.dim_IntList"
)


@functools.cache
def redirect_cuda() -> None:
    """Patch torch, for the rest of this process."""
    _redirect_constructors()
    _redirect_moves()
    _redirect_autocast()
    _redirect_workers()
    _replace_cuda_module()


def _is_cuda(device: object) -> bool:
    """A bare number is the index of a GPU."""
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return isinstance(device, Integral)


def _on_cpu(device: Any) -> Any:
    return _CPU if _is_cuda(device) else device


def _without_cuda(kind: Any) -> Any:
    """The CPU's name for a kind of device, such as "cuda", or of tensor."""
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        return kind.replace(".cuda", "")
    return "cpu" if _is_cuda(kind) else kind


def _is_called_by_script() -> bool:
    """Whether the caller's caller is outside torch and spcli."""
    module = sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001
    return module.partition(".")[0] not in ("torch", "spcli")


def _wrap(owner: Any, name: str, wrapper: Callable[[Function], Function]) -> None:
    original = getattr(owner, name)
    wrapped = functools.wraps(original)(wrapper(original))
    if isinstance(owner, ModuleType):  # Where pickle will find it.
        wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
    if (operator := _find_builtin(original)) is not None:  # type: ignore[no-untyped-call]
        _register_builtin(wrapped, operator)  # For TorchScript.
    setattr(owner, name, wrapped)


def _rewrite(owner: Any, name: str, **rules: Function) -> None:
    """Pass these arguments of a Python function, or their defaults, through their rules."""

    def wrapper(function: Function) -> Function:
        signature = inspect.signature(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            for key in rules.keys() & signature.parameters.keys():
                value = bound.arguments.get(key, signature.parameters[key].default)
                bound.arguments[key] = rules[key](value)
            return function(*bound.args, **bound.kwargs)

        return call

    _wrap(owner, name, wrapper)


def _redirect_constructors() -> None:
    def constructor(function: Function) -> Function:
        may_share = function in sharing

        def construct(*args: Any, **kwargs: Any) -> Any:
            kwargs.pop("pin_memory", None)
            if "device" not in kwargs or not _is_cuda(kwargs["device"]):
                return function(*args, **kwargs)
            result = function(*args, **kwargs | {"device": _CPU})
            return _copy(result) if may_share else result

        return construct

    sharing = torch.as_tensor, torch.asarray
    listed = _device_constructors()
    for owner in (torch, torch.fft, torch.nested):
        for name, value in list(vars(owner).items()):
            if inspect.isroutine(value) and value in listed:
                _wrap(owner, name, constructor)
    for name in _MORE_CONSTRUCTORS.split():
        _wrap(torch, name, constructor)
    for name in _NEW_METHODS.split():
        _wrap(Tensor, name, constructor)
    _rewrite(DeviceContext, "__init__", device=_on_cpu)  # Behind `set_default_device` too.
    _rewrite(torch, "set_default_tensor_type", t=_without_cuda)
    _rewrite(torch.random, "fork_rng", devices=lambda _: [])
    torch.Generator = _GeneratorType("Generator", (_Generator,), {})  # type: ignore[misc]


_Generator = torch.Generator


class _GeneratorType(type(_Generator)):  # type: ignore[misc]
    def __call__(cls, device: Any = _CPU) -> Any:
        return _Generator(_on_cpu(device))

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator)


def _copy(tensor: Tensor) -> Tensor:
    """A move between devices copies, so a script may go on to change either tensor in place.

    Parameters and other tensors that need gradients keep their identity instead.
    """
    return tensor if tensor.requires_grad or type(tensor) is not Tensor else tensor.clone()


def _redirect_moves() -> None:
    def to(function: Function) -> Function:
        def move(self: Any, *args: Any, **kwargs: Any) -> Any:
            device = kwargs.get("device", args[0] if args else None)
            if not (_is_cuda(device) or (isinstance(device, str) and device == "cpu")):
                return function(self, *args, **kwargs)
            rest = args if kwargs.pop("device", None) is not None else args[1:]
            result = function(self, _CPU, *rest, **kwargs)
            return _copy(result) if result is self and isinstance(self, Tensor) else result

        return move

    def cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **layout: Any) -> Any:
        return self.to("cpu", **layout)

    def convert(function: Function) -> Function:
        return lambda self, dtype=None, *args, **kwargs: function(
            self, _without_cuda(dtype), *args, **kwargs
        )

    _wrap(Tensor, "to", to)
    _wrap(torch.nn.Module, "to", to)
    _wrap(Tensor, "type", convert)
    for name in ("cuda", "cpu", "pin_memory"):
        _wrap(Tensor, name, lambda _: lambda *args, **kwargs: cuda(*args, **kwargs))
    _wrap(Tensor, "record_stream", lambda _: lambda self, stream: None)
    for storage in (torch.UntypedStorage, torch.TypedStorage):  # As a `map_location` moves them.
        _wrap(storage, "cuda", lambda _: lambda self, *args, **kwargs: self)
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, place: storage if _is_cuda(place) else None
    )
    _rewrite(torch.jit, "load", map_location=lambda place: _on_cpu(place or _CPU))


def _redirect_autocast() -> None:
    def autocast(function: Function) -> Function:
        def start(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
            if device_type == "cuda":
                device_type, dtype = "cpu", dtype or torch.float16
            return function(self, device_type, dtype, *args, **kwargs)

        return start

    def query(function: Function) -> Function:
        def ask(device_type: str = "cuda") -> Any:
            return function(_without_cuda(device_type) if _is_called_by_script() else device_type)

        return ask

    def in_float32(operator: Function, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            return operator(*map(widened, args), **kwargs)

    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_narrow else value

    _wrap(torch.autocast, "__init__", autocast)
    _wrap(torch, "is_autocast_enabled", query)
    _wrap(torch, "get_autocast_dtype", query)
    _rewrite(torch.amp.GradScaler, "__init__", device=_without_cuda)
    _rewrite(torch.amp, "custom_fwd", device_type=_without_cuda)
    _rewrite(torch.amp, "custom_bwd", device_type=_without_cuda)
    for name in _FLOAT32_OPS.split():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        _ATEN.impl(name, functools.partial(in_float32, operator), "AutocastCPU")  # type: ignore[no-untyped-call]


_ATEN = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


def _redirect_workers() -> None:
    def backend(name: Any) -> Any:
        return "gloo" if "nccl" in str(name).lower() else name

    _rewrite(torch.utils.data.DataLoader, "__init__", pin_memory=lambda _: False)
    if torch.distributed.is_available():
        parallel = torch.nn.parallel.DistributedDataParallel
        _rewrite(parallel, "__init__", device_ids=_nothing, output_device=_nothing)
        for name in ("init_process_group", "new_group"):
            _rewrite(torch.distributed, name, backend=backend, device_id=_nothing)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _always(value: Any) -> Function:
    return lambda *args, **kwargs: value


class _Event:
    """The CPU has finished its work when a call returns, so an event is a reading of the clock."""

    __init__ = synchronize = wait = _nothing
    query = _always(True)

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1000 * (end_event.seconds - self.seconds)


class _Stream(nullcontext):  # type: ignore[type-arg]
    __init__ = synchronize = wait_event = wait_stream = _nothing
    query = _always(True)
    device, cuda_stream, priority, enter_result = _CPU, 0, 0, None

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


def _cuda_names() -> dict[str, Any]:
    """What a script finds in `torch.cuda`. No GPU memory is in use, so the counters are zero."""
    memory, random = psutil.virtual_memory, torch.default_generator
    properties = SimpleNamespace(name="CPU", major=0, minor=0, total_memory=memory().total)
    properties.multi_processor_count = torch.get_num_threads()
    groups = {
        "is_available is_initialized is_bf16_supported": _always(True),
        "is_current_stream_capturing": _always(False),
        "device_count": _always(1),
        "current_device memory_allocated memory_reserved memory_cached max_memory_allocated "
        "max_memory_reserved max_memory_cached memory_usage utilization": _always(0),
        "init set_device set_stream synchronize empty_cache ipc_collect reset_peak_memory_stats "
        "reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats "
        "set_per_process_memory_fraction set_sync_debug_mode mark start stop": _nothing,
        "device device_of stream": _always(nullcontext()),
        "current_stream default_stream": _always(_Stream()),
        "Stream": _Stream,
        "Event": _Event,
        "get_device_name": _always(properties.name),
        "get_device_capability": _always((0, 0)),
        "get_device_properties": _always(properties),
        "mem_get_info": lambda device=None: (memory().available, memory().total),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_snapshot": list,
        "memory_summary": _always("No GPU memory is in use under --device cpu."),
        "manual_seed manual_seed_all": lambda seed: _nothing(random.manual_seed(int(seed))),
        "initial_seed": random.initial_seed,
        "get_rng_state": lambda device=None: random.get_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "get_rng_state_all": lambda: [random.get_state()],
        "set_rng_state_all": lambda new_states: torch.set_rng_state(new_states[0]),
    }
    legacy = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
    names = {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in legacy.split()}
    return names | {name: value for group, value in groups.items() for name in group.split()}


def _replace_cuda_module() -> None:
    names = _cuda_names()

    class ForScripts(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            original = super().__getattribute__(name)
            return names[name] if name in names and _is_called_by_script() else original

    cuda = torch.cuda
    cuda.is_available = _always(False)  # Even where there is a GPU, for DataParallel and the like.
    cuda.nvtx.range_push = cuda.nvtx.range_pop = _nothing  # Called by `nvtx.range`.
    for module in (cuda, cuda.memory, cuda.nvtx, cuda.profiler, cuda.random, cuda.streams):
        module.__class__ = ForScripts
