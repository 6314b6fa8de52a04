"""Python imports this at start-up in each process under `spcli exec`. See compat/importing.py."""

import importlib
import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path


def _prepare(folder: Path) -> None:
    if os.environ.get("SPCLI_EXEC_PREFIX") != sys.prefix:
        return  # The script has started another installation of Python, which may lack spcli.
    if importlib.util.find_spec("spcli") is None:
        sys.path.append(str(folder.parents[2]))
    from spcli.compat.importing import prepare_process

    prepare_process()


def _import_hidden_sitecustomize() -> None:
    this = sys.modules.pop(__name__)
    with suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


_folder = Path(__file__).parent
sys.path[:] = [entry for entry in sys.path if entry != str(_folder)]
try:
    _import_hidden_sitecustomize()
finally:  # Python would go on after an error, and run the script on other libraries.
    _prepare(_folder)
