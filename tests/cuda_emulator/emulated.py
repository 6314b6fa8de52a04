"""Runs `spcli` or `pytest` with the emulator in place of the CUDA core.

python emulated.py MODULE spcli|pytest ARGUMENTS...
"""

import importlib.util
import runpy
import sys

_, module, *sys.argv = sys.argv
spec = importlib.util.spec_from_file_location("spcli._cuda", module)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
runpy.run_module(sys.argv[0], run_name="__main__")
