"""The scan that each preset is timed on, and how to read it."""

from typing import Any

SCANS: dict[str, tuple[str, dict[str, Any]]] = {
    "second": ("kitti_seq_000000.bin", {}),
    "centerpoint": (
        "nuscenes_multisweep_ff9eff43.bin",
        {"fields": "x,y,z,intensity,time", "dtype": "float16"},
    ),
    "minkunet": ("semantickitti_spvnas_000000.bin", {}),
}
