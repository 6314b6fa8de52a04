"""Making the imports of spconv, TorchSparse and MinkowskiEngine give spcli's, in children too.

Environment variables lead each child to `startup/sitecustomize.py`, which calls `prepare_process`.
Nothing here imports torch or NumPy, since a script may first set their environment variables.
"""

import atexit
import ctypes
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NoReturn, cast

from spcli.compat.stand_ins import Lacking, unsupported
from spcli.errors import SpcliError, option
from spcli.machine import shorten_idle_spinning

TORCHSPARSE_VERSIONS = ("2.1", "1.4")

# For each top-level module, the package of `spcli.compat` whose `modules()` builds it.
_LIBRARIES = {
    "spconv": "spconv",
    "cumm": "spconv",
    "torchsparse": "torchsparse",
    "MinkowskiEngine": "minkowski",
    "MinkowskiEngineBackend": "minkowski",
}

_STARTUP = str(Path(__file__).absolute().with_name("startup"))
_PREFIX = "SPCLI_EXEC_PREFIX"
_TORCHSPARSE = "SPCLI_EXEC_TORCHSPARSE"  # Empty if no version was stated.
_DEVICE = "SPCLI_EXEC_DEVICE"
_JOURNAL = "SPCLI_EXEC_JOURNAL"

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


class _Importer:
    """The finder and loader of the stand-in libraries."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _LIBRARIES and name not in self._modules:
            parent, _dot, child = name.rpartition(".")
            if parent not in self._modules:
                return None
            module = getattr(self._modules[parent], child, None)
            if not isinstance(module, Lacking) and module not in self._modules.values():
                raise ModuleNotFoundError(unsupported(name), name=name)
            self._modules[name] = cast(ModuleType, module)
        return self._spec(name)

    def _spec(self, name: str) -> ModuleSpec:
        return ModuleSpec(name, self, origin="spcli", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        _keep_freed_memory()
        if spec.name not in self._modules:
            home = import_module(f"spcli.compat.{_LIBRARIES[spec.name]}")
            version = [_torchsparse_version()] if spec.name == "torchsparse" else []
            for name, module in home.modules(*version).items():
                # Loading a submodule later would replace a function that has its name.
                self._modules[name] = sys.modules[name] = module
                module.__spec__ = self._spec(name)
        return self._modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        pass


class _RedirectOnImport:
    """A finder that has the usual ones find torch, and redirects CUDA once torch has loaded."""

    def __init__(self) -> None:
        self._is_finding = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_redirect(module: ModuleType) -> None:
                load(module)
                _redirect_cuda()

            spec.loader.exec_module = load_and_redirect  # type: ignore[method-assign]
        return spec


def _redirect_cuda() -> None:
    """At once if torch has been imported, and otherwise when it is."""
    if "torch" in sys.modules:
        import_module("spcli.compat.cuda_on_cpu").redirect_cuda()
    else:
        sys.meta_path.insert(0, _RedirectOnImport())


def _suggest_device() -> None:
    """At exit, name the option if the script has failed for want of a GPU."""
    error, torch = getattr(sys, "last_value", None), sys.modules.get("torch")
    if error is None or torch is None or redirects_cuda() or isinstance(error, OSError):
        return
    import traceback

    lines = [frame.line for frame in traceback.extract_tb(error.__traceback__)]
    text = f"{error} {lines[-1:] if isinstance(error, AssertionError) else ''}"
    if re.search("cuda|gpu|nvidia|nccl|accelerator", text, re.I) and not torch.cuda.is_available():
        sys.stderr.write(
            "spcli: torch finds no GPU here. To keep on the CPU whatever the script puts on CUDA, "
            'run it with `spcli exec --device cpu`, or call install(device="cpu").\n'
        )


@functools.cache
def _keep_freed_memory() -> None:
    """Have glibc reuse the memory of torch's tensors between layers, unless the user has tuned it.

    By default it returns large blocks to the kernel, and faulting them in again takes as long as
    the norms and activations that fill them.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not tuned and hasattr(library := ctypes.CDLL(None), "gnu_get_libc_version"):
        library.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        library.mallopt(_M_MMAP_THRESHOLD, 64 << 20)


def install(torchsparse: str | None = None, device: str | None = None) -> None:
    """Make later imports of spconv, TorchSparse and MinkowskiEngine give spcli's.

    This also holds in child processes. A later call keeps the settings that it leaves out.

    Args:
        torchsparse: The version to behave as: "2.1", the default, or "1.4", which also runs 2.0.
        device: With "cpu", whatever the program puts on CUDA stays on the CPU.
    """
    variables = _child_variables(torchsparse, device)
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        if imported := [name for name in _LIBRARIES if sys.modules.get(name) is not None]:
            raise SpcliError(
                f"the real {imported[0]} has been imported already",
                "Call spcli.compat.install() before any import of it, or use spcli exec.",
            )
        sys.meta_path.insert(0, _Importer())
        atexit.register(_suggest_device)
    elif "torchsparse" in sys.modules and torchsparse not in (None, _torchsparse_version()):
        raise SpcliError(f"torchsparse has been imported already, as {_torchsparse_version()}")
    os.environ.update(variables)
    shorten_idle_spinning()
    if redirects_cuda():
        _redirect_cuda()


def redirects_cuda() -> bool:
    """Whether `--device cpu` or `install(device="cpu")` holds."""
    return _DEVICE in os.environ


def stated_torchsparse() -> str | None:
    """The version that was asked for by `--torchsparse` or `install`, if one was."""
    return os.environ.get(_TORCHSPARSE) or None


def _torchsparse_version() -> str:
    return stated_torchsparse() or TORCHSPARSE_VERSIONS[0]


def _child_variables(torchsparse: str | None, device: str | None) -> dict[str, str]:
    """With these in its environment, a Python calls `prepare_process` first."""
    if torchsparse not in (None, *TORCHSPARSE_VERSIONS):
        raise SpcliError(
            f"{option('torchsparse', torchsparse)} is not supported",
            "Pass 2.1, or 1.4, which also stands for 2.0.",
        )
    if device not in (None, "cpu"):
        raise SpcliError(
            f"{option('device', device)} is not supported",
            "Pass cpu, or leave it out so that the script chooses its own devices.",
        )
    inherited = os.environ.get("PYTHONPATH", "")
    others = [entry for entry in inherited.split(os.pathsep) if inherited and entry != _STARTUP]
    variables = {"PYTHONPATH": os.pathsep.join([_STARTUP, *others]), _PREFIX: sys.prefix}
    variables[_TORCHSPARSE] = torchsparse or stated_torchsparse() or ""
    return variables if device is None else variables | {_DEVICE: device}


def python_command(words: Sequence[str], is_module: bool) -> list[str]:
    """A script runs in a new Python, so that it meets exactly what `python` would give it."""
    if not is_module and words[0] != "-" and not Path(words[0]).exists():
        raise SpcliError(f"{words[0]}: there is no such script")
    return [sys.executable, "-m" if is_module else "--", *words]


def become_script(
    words: Sequence[str], is_module: bool, torchsparse: str | None, device: str | None
) -> NoReturn:
    """Replace this process with the script, in which the libraries are spcli's."""
    command = python_command(words, is_module)
    os.execve(sys.executable, command, os.environ | _child_variables(torchsparse, device))


def shadow_environment(journal: str, device: str | None) -> dict[str, str]:
    """The environment of a script that keeps its real libraries, and logs verdicts in `journal`."""
    environment = os.environ | _child_variables(None, device) | {_JOURNAL: journal}
    del environment[_TORCHSPARSE]
    return environment


class _WatchOnImport:
    """A finder that finds nothing. It starts the watcher when a library is about to need torch."""

    def __init__(self, journal: Path) -> None:
        self._journal: Path | None = journal

    def find_spec(self, name: str, *_: object) -> None:
        if self._journal and name in ("spconv.pytorch", "torchsparse.nn", "MinkowskiConvolution"):
            journal, self._journal = self._journal, None
            from spcli.compat.shadow.watch import Watcher

            Watcher(journal).start()


def prepare_process() -> None:
    if _TORCHSPARSE in os.environ:
        install()
        return
    sys.meta_path.insert(0, _WatchOnImport(Path(os.environ[_JOURNAL])))
    atexit.register(_suggest_device)
    if redirects_cuda():
        _redirect_cuda()
