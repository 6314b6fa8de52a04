"""The hook that judges each sparse layer's call inside a script's process."""

import gc
import inspect
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook

from spcli.compat.adapter import ShadowAdapter, layer_of, overridden, tensor_adapter
from spcli.compat.shadow.journal import Entry, is_worse, write_entry
from spcli.compat.shadow.judge import Call, judge_call, with_sample_alone, with_second_call
from spcli.diff.report import Finding
from spcli.errors import SpcliError, collecting_warnings
from spcli.nn.torch_integration import eager

# Every call is judged. Each layer's first calls, and any that differs, are also repeated.
_REPEATED_CALLS = 3


class Watcher:
    def __init__(self, folder: Path) -> None:
        self._folder, self._paths = folder, LayerPaths()
        self._worst: dict[str, Finding] = {}
        self._notes: set[str] = set()
        self._calls: Counter[str] = Counter()
        self._lock, self._is_judging = threading.RLock(), False

    def start(self) -> None:
        see = eager(self._see, allow_tracing=True)
        # Before torch 2.6, a hook on all modules is not shown keyword arguments.
        if "with_kwargs" in inspect.signature(register_module_forward_hook).parameters:
            register_module_forward_hook(see, with_kwargs=True)
        else:
            register_module_forward_hook(lambda module, args, out: see(module, args, {}, out))

    def _see(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        input, *others = [a for a in (*args, *kwargs.values()) if a is not None] or [None]
        has_window = hasattr(module, "kernel_size") or hasattr(module, "kernel_generator")
        adapter = tensor_adapter(input) if has_window else None
        if not isinstance(adapter, ShadowAdapter):
            return
        with self._lock:
            if self._is_judging or (layer := layer_of(module, input)) is None:
                return
            self._is_judging = True
            try:
                self._record(Call(adapter, module, layer, input, result), bool(others))
            finally:
                self._is_judging = False

    def _record(self, call: Call, has_other_inputs: bool) -> None:
        name = self._paths.name(call.module)
        worst = self._worst.get(name)
        if worst is not None and worst.verdict == "mismatch":
            return
        try:
            _check_supported(call, has_other_inputs)
            with torch.no_grad(), collecting_warnings():
                finding = self._judge(name, call)
        except Exception as error:  # The script must go on as it would without --shadow.
            self._note(call, name, f"was not judged: {_reason(error)}.")
            return
        if is_worse(finding, worst):
            if finding.differs and overridden(call.module, "forward"):
                kind = type(call.module).__name__
                finding.remarks.append(f"{kind} has its own forward, which may be the cause.")
            self._worst[name] = finding
            write_entry(self._folder, Entry(_library(call), name, finding))

    def _judge(self, name: str, call: Call) -> Finding:
        finding = judge_call(name, call)
        self._calls[name] += 1
        if finding.differs or self._calls[name] <= _REPEATED_CALLS:
            try:
                finding = with_second_call(finding, call)
                finding = with_sample_alone(finding, call)
            except Exception as error:
                self._note(call, name, f"could not be called again: {_reason(error)}.")
        return finding

    def _note(self, call: Call, name: str, problem: str) -> None:
        if (note := f"'{name}' {problem}") not in self._notes:
            self._notes.add(note)
            write_entry(self._folder, Entry(_library(call), name, note=note))


def _reason(error: Exception) -> str:
    return error.message if isinstance(error, SpcliError) else repr(error)


def _library(call: Call) -> str:
    name = call.adapter.name
    return f"{name} {getattr(sys.modules.get(name), '__version__', '')}".strip()


def _check_supported(call: Call, has_other_inputs: bool) -> None:
    forward = inspect.unwrap(overridden(call.module, "forward"))
    if inspect.isfunction(forward) and not any("forward" in n for n in forward.__code__.co_names):
        raise SpcliError(
            f"{type(call.module).__name__} replaces the library's forward with its own"
        )
    if has_other_inputs or call.layer.activation is not None:
        raise SpcliError("it takes a second input, or has an activation built in")
    if tensor_adapter(call.result) is None:
        raise SpcliError("its result is not a sparse tensor")
    if getattr(call.input, "is_quantized", False):
        raise SpcliError("its input is quantized")


class LayerPaths:
    """Names each layer by its path in its model, as `named_modules` gives it."""

    def __init__(self) -> None:
        self._paths: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._uses: Counter[str] = Counter()

    def name(self, layer: Module) -> str:
        """If two models have the same path, the later layer's name gets a number."""
        if layer not in self._names:
            if layer not in self._paths:
                model = _largest_model_around(layer)
                self._paths.update({module: path for path, module in model.named_modules()})
            path = self._paths[layer] or type(layer).__name__
            # DataParallel makes new copies of the layers for each call.
            self._uses[path] += 0 if vars(layer).get("_is_replica") else 1
            self._names[layer] = path if self._uses[path] <= 1 else f"{path} ({self._uses[path]})"
        return self._names[layer]


def _largest_model_around(layer: Module) -> Module:
    """A module does not know its parent, and a script may call any part or method of its model."""
    modules = (found for found in gc.get_objects() if issubclass(type(found), Module))
    whole = (module for module in modules if "_modules" in vars(module))
    around = (module for module in whole if any(part is layer for part in module.modules()))
    return max(around, key=lambda module: len(list(module.modules())), default=layer)
