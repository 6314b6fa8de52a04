"""Making `import spconv` and `import torchsparse` give spcli's.

Nothing here imports torch or NumPy, since a script may first set their environment variables.
"""

import ctypes
import functools
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from spcli.compat.launch import install_in_children
from spcli.compat.unsupported import unsupported_module
from spcli.errors import SpcliError

TORCHSPARSE_VERSIONS = ("2.1", "1.4")

# Each library's package here has `has_module(name)` and `load(name)`.
_PROVIDERS = {
    "spconv": "spcli.compat.spconv",
    "cumm": "spcli.compat.spconv",
    "torchsparse": "spcli.compat.torchsparse",
}

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


class _Importer:
    """A finder and a loader."""

    def __init__(self, torchsparse: str) -> None:
        self.torchsparse = torchsparse

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        library = name.partition(".")[0]
        if library not in _PROVIDERS:
            return None
        if name != library and not self._ask("has_module", name):
            raise unsupported_module(name)
        return ModuleSpec(name, self, origin="spcli", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        _keep_freed_memory()
        module = self._ask("load", spec.name)
        assert isinstance(module, ModuleType)
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass

    def _ask(self, function: str, name: str) -> object:
        library = name.partition(".")[0]
        version = [self.torchsparse] if library == "torchsparse" else []
        return getattr(importlib.import_module(_PROVIDERS[library]), function)(name, *version)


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
    """From here on, both libraries are spcli's, also in the Python processes that this one starts.

    `torchsparse` is the version to behave as: "2.1", which is the default, or "1.4".
    """
    installed = next((each for each in sys.meta_path if isinstance(each, _Importer)), None)
    version = torchsparse or (installed.torchsparse if installed else TORCHSPARSE_VERSIONS[0])
    if version not in TORCHSPARSE_VERSIONS:
        raise SpcliError(
            f"spcli has no TorchSparse {version!r}",
            "Give '2.1', or '1.4', which also stands for 2.0.",
        )
    if installed is None:
        if imported := [name for name in _PROVIDERS if sys.modules.get(name) is not None]:
            raise SpcliError(
                f"the real {imported[0]} has been imported already",
                "Call spcli.compat.install() before any import of it, or use spcli exec.",
            )
        sys.meta_path.insert(0, _Importer(version))
    elif version != installed.torchsparse:
        if "torchsparse" in sys.modules:
            raise SpcliError(f"torchsparse has been imported already, as {installed.torchsparse}")
        installed.torchsparse = version
    install_in_children(version)
