"""Runs `spcli`, `pytest` or a script with the emulator in place of the CUDA core.

python emulated.py MODULE spcli|pytest|SCRIPT.py ARGUMENTS...
"""

import importlib.util
import runpy
import sys
from pathlib import Path

_, module, *sys.argv = sys.argv
spec = importlib.util.spec_from_file_location("spcli._cuda", module)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
if sys.argv[0].endswith(".py"):
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    runpy.run_module(sys.argv[0], run_name="__main__")
