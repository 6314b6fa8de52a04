"""int8 against our own float32, with map building. Exits with 1 if a target is missed.

    python benchmarks/int8.py SCANS

Each network is calibrated on the scan that it is timed on. `street` has its trained weights.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from measure import Targets, alternate, print_markdown
from scans import load_model, read_scan

from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.data.precision import Precision
from spcli.engine.executor import Program
from spcli.machine import processor_name
from spcli.quantize.calibration import Calibration, reasons_for_fp32

SCAN_OF = {
    "second": "second",
    "centerpoint": "centerpoint",
    "minkunet": "minkunet",
    "street": "minkunet",
}
TARGETS = {"avx2": 1.5, "vnni": 2.5}
WITH_TARGETS = ("centerpoint", "minkunet")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    given, rows, targets = parser.parse_args(), [], Targets()
    devices = [CpuBackend(name, given.threads) for name in instruction_sets() if name != "portable"]
    for preset, scan in SCAN_OF.items():
        model = load_model(preset, threads=given.threads)
        tensor, program = model.prepare(model.voxelize(read_scan(given.scans, scan)).tensor)
        calibration = Calibration(program.graph, reasons_for_fp32(program.graph, ()))
        calibration.observe(program, tensor)
        weights = {**program.weights, **calibration.ranges(program.weights)}
        outputs = [model.config.results[name] for name in model.config.outputs]
        for device in devices:
            sides = (
                Program(program.graph, weights, device, p) for p in (Precision.FP32, Precision.INT8)
            )
            fp32, int8 = alternate(
                [partial(side.run, tensor, outputs) for side in sides], given.rounds
            )
            target = TARGETS.get(device.int8_unit) if preset in WITH_TARGETS else None
            times = (f"{seconds * 1e3:,.0f} ms" for seconds in (fp32, int8))
            ratios = f"{fp32 / int8:.2f}x", f"{target}x" if target else ""
            rows.append((f"`{preset}`", device.name, device.int8_unit, *times, *ratios))
            targets.require(fp32 >= (target or 0) * int8, f"{preset} with {device.int8_unit}")
    print(f"{processor_name()}, {given.threads} threads; medians of {given.rounds}.\n")
    print_markdown(("Network", "Device", "Products", "fp32", "int8", "Ratio", "Target"), rows)
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
