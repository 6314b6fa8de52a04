"""The hook that sees each module's call in a script's process."""

import inspect
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from spcli.compat.capture.libraries import as_sparse_layer
from spcli.compat.shadow.calls import Call, features_of
from spcli.compat.shadow.faults import judge_call, with_sample_alone, with_second_call
from spcli.compat.shadow.journal import Entry, is_worse, write_entry
from spcli.compat.shadow.paths import LayerPaths
from spcli.diff.findings import Finding
from spcli.errors import SpcliError, collecting_warnings
from spcli.nn.torch_integration import eager

# Every call is judged. These first ones of each layer, and any that differs, are also made again.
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
        given, *others = [a for a in (*args, *kwargs.values()) if a is not None] or [None]
        if not hasattr(module, "kernel_size") or features_of(given) is None:
            return
        with self._lock:
            if self._is_judging or (layer := as_sparse_layer(module, given)) is None:
                return
            self._is_judging = True
            try:
                self._record(Call(module, layer, given, result), bool(others))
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
        except Exception as error:  # The script must go on as it would without us.
            self._note(call, name, f"was not judged: {_reason(error)}.")
            return
        if is_worse(finding, worst):
            if finding.differs and _own_forward(call.module):
                kind = type(call.module).__name__
                finding.remarks.append(f"{kind} has its own forward, which may be the cause.")
            self._worst[name] = finding
            write_entry(self._folder, Entry(call.library, name, finding))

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
            write_entry(self._folder, Entry(call.library, name, note=note))


def _reason(error: Exception) -> str:
    return error.message if isinstance(error, SpcliError) else repr(error)


def _own_forward(module: Any) -> Any:
    """The `forward` of a script's subclass, or None."""
    home = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    is_the_librarys = home.__module__.partition(".")[0] in ("spconv", "torchsparse")
    return None if is_the_librarys else inspect.unwrap(vars(home)["forward"])


def _check_supported(call: Call, has_other_inputs: bool) -> None:
    module, forward = call.module, _own_forward(call.module)
    if forward and not any("forward" in name for name in forward.__code__.co_names):
        raise SpcliError(f"{type(module).__name__} replaces the library's forward with its own")
    if has_other_inputs or call.layer.activation is not None:
        raise SpcliError("it takes a second input, or has an activation built in")
    if features_of(call.result) is None:
        raise SpcliError("its result is not a sparse tensor")
    if getattr(call.given, "is_quantized", False):
        raise SpcliError("its input is quantized")
