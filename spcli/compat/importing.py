"""Making `import spconv` and `import torchsparse` give spcli's, here and in child processes.

Environment variables lead each child to `startup/sitecustomize.py`, which calls `prepare_process`.
Nothing here imports torch or NumPy, since a script may first set their environment variables.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from spcli.compat.stand_ins import unsupported
from spcli.errors import SpcliError, option

TORCHSPARSE_VERSIONS = ("2.1", "1.4")

_LIBRARIES = ("spconv", "cumm", "torchsparse")

_STARTUP = str(Path(__file__).absolute().with_name("startup"))
_PREFIX = "SPCLI_EXEC_PREFIX"
_TORCHSPARSE = "SPCLI_EXEC_TORCHSPARSE"
_JOURNAL = "SPCLI_EXEC_JOURNAL"

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


class _Importer:
    """The finder and loader of the stand-in libraries."""

    def __init__(self, torchsparse: str) -> None:
        self.torchsparse = torchsparse
        self._modules: dict[str, ModuleType] = {}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if (library := name.partition(".")[0]) not in _LIBRARIES:
            return None
        if name != library and name not in self._modules:
            raise ModuleNotFoundError(unsupported(name))
        return ModuleSpec(name, self, origin="spcli", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        _keep_freed_memory()
        if spec.name == "torchsparse":
            self._modules |= import_module("spcli.compat.torchsparse").modules(self.torchsparse)
        elif spec.name in _LIBRARIES:
            self._modules |= import_module("spcli.compat.spconv").modules()
        return self._modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        pass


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


def install(torchsparse: str | None = None) -> None:
    """Make later imports of spconv and TorchSparse give spcli's, also in child processes.

    Args:
        torchsparse: The version to behave as: "2.1", the default, or "1.4", which also runs 2.0.
    """
    installed = next((each for each in sys.meta_path if isinstance(each, _Importer)), None)
    version = _checked_version(torchsparse or (installed.torchsparse if installed else None))
    if installed is None:
        if imported := [name for name in _LIBRARIES if sys.modules.get(name) is not None]:
            raise SpcliError(
                f"the real {imported[0]} has been imported already",
                "Call spcli.compat.install() before any import of it, or use spcli exec.",
            )
        sys.meta_path.insert(0, _Importer(version))
    elif version != installed.torchsparse:
        if "torchsparse" in sys.modules:
            raise SpcliError(f"torchsparse has been imported already, as {installed.torchsparse}")
        installed.torchsparse = version
    _install_in_children(version)


def _checked_version(version: str | None) -> str:
    if version not in (None, *TORCHSPARSE_VERSIONS):
        raise SpcliError(
            f"{option('torchsparse', version)} is not supported",
            "Pass 2.1, or 1.4, which also stands for 2.0.",
        )
    return version or TORCHSPARSE_VERSIONS[0]


def _startup_variables() -> dict[str, str]:
    inherited = os.environ.get("PYTHONPATH", "")
    others = [entry for entry in inherited.split(os.pathsep) if inherited and entry != _STARTUP]
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others]), _PREFIX: sys.prefix}


def _install_in_children(torchsparse: str | None) -> None:
    """Each Python that this process starts from now on calls `install` first."""
    os.environ.update(_startup_variables() | {_TORCHSPARSE: _checked_version(torchsparse)})


def python_command(words: Sequence[str], is_module: bool) -> list[str]:
    """A script runs in a new Python, so that it meets exactly what `python` would give it."""
    if not is_module and words[0] != "-" and not Path(words[0]).exists():
        raise SpcliError(f"{words[0]}: there is no such script")
    return [sys.executable, "-m" if is_module else "--", *words]


def become_script(words: Sequence[str], is_module: bool, torchsparse: str | None) -> NoReturn:
    """Replace this process with the script, in which both libraries are spcli's."""
    command = python_command(words, is_module)
    _install_in_children(torchsparse)
    os.execv(sys.executable, command)


def shadow_environment(journal: str) -> dict[str, str]:
    """The environment of a script that keeps its real libraries, and logs verdicts in `journal`."""
    environment = os.environ | _startup_variables() | {_JOURNAL: journal}
    environment.pop(_TORCHSPARSE, None)
    return environment


class _WatchOnImport:
    """A finder that finds nothing. It starts the watcher when a library is about to need torch."""

    def __init__(self, journal: Path) -> None:
        self._journal: Path | None = journal

    def find_spec(self, name: str, *_: object) -> None:
        if self._journal is not None and name in ("spconv.pytorch", "torchsparse.nn"):
            journal, self._journal = self._journal, None
            from spcli.compat.shadow.watch import Watcher

            Watcher(journal).start()


def prepare_process() -> None:
    if _TORCHSPARSE in os.environ:
        install(os.environ[_TORCHSPARSE])
    else:
        sys.meta_path.insert(0, _WatchOnImport(Path(os.environ[_JOURNAL])))
