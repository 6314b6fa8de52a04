"""The modules of TorchSparse 1.4 and 2.1, which `spcli.compat.install` imports from here."""

import importlib
from types import ModuleType

from spcli.compat.torchsparse.names import modules_of
from spcli.compat.unsupported import unsupported_names


def has_module(name: str, version: str) -> bool:
    return name in modules_of(version)


def load(name: str, version: str) -> ModuleType:
    def find_submodule(child: str) -> ModuleType:
        if not has_module(f"{name}.{child}", version):
            unsupported_names(name)(child)
        return importlib.import_module(f"{name}.{child}")

    module = ModuleType(name)
    vars(module).update(modules_of(version)[name], __getattr__=find_submodule)
    return module
