"""Starting a script for `spcli exec`, and passing spcli's libraries on to child processes.

The script runs in a new Python, so that it meets exactly what `python` would give it. The
environment leads that Python, and each one that it starts, to `startup/sitecustomize.py`.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_STARTUP = str(Path(__file__).absolute().with_name("startup"))
_PREFIX = "SPCLI_EXEC_PREFIX"
_TORCHSPARSE = "SPCLI_EXEC_TORCHSPARSE"


def _startup_variables() -> dict[str, str]:
    inherited = os.environ.get("PYTHONPATH", "")
    others = [entry for entry in inherited.split(os.pathsep) if inherited and entry != _STARTUP]
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others]), _PREFIX: sys.prefix}


def install_in_children(torchsparse: str) -> None:
    """Each Python that this process starts from now on calls `install` first."""
    os.environ.update(_startup_variables() | {_TORCHSPARSE: torchsparse})


def become_script(arguments: Sequence[str], torchsparse: str) -> NoReturn:
    """Replace this process with `python ARGUMENTS`, in which both libraries are spcli's."""
    install_in_children(torchsparse)
    os.execv(sys.executable, [sys.executable, *arguments])


def prepare_process() -> None:
    """This imports neither torch nor NumPy, since a script may set their variables first."""
    from spcli.compat import install

    install(torchsparse=os.environ[_TORCHSPARSE])
