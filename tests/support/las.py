"""LAS files with GeoTIFF keys, and PDAL as the judge of what spcli writes."""

import os
import re
import shutil
import subprocess

import laspy
import numpy as np
import pytest


def with_geo_keys(data, keys):
    """GeoTIFF keys as the specification lays them out. Floats and text have their own records."""
    doubles, text, rows = [], "", [(1, 1, 0, len(keys))]
    for key, value in keys.items():
        if isinstance(value, float):
            rows.append((key, 34736, 1, len(doubles)))
            doubles.append(value)
        elif isinstance(value, str):
            rows.append((key, 34737, len(value) + 1, len(text)))
            text += f"{value}|"
        else:
            rows.append((key, 0, 1, value))
    tables = {34735: np.array(rows, "<u2"), 34736: np.array(doubles)}
    tables[34737] = np.frombuffer(text.encode(), "u1")
    for number, table in tables.items():
        if table.size:
            data.header.vlrs.append(laspy.VLR("LASF_Projection", number, "", table.tobytes()))
    return data


def require(name, is_there):
    """A missing program skips its tests, unless SPCLI_REQUIRE_PROGRAMS is set."""
    if not is_there:
        stop = pytest.fail if os.environ.get("SPCLI_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"{name} is not installed")


def run_program(program, *arguments):
    require(program, shutil.which(program))
    finished = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert not re.search(r"(?i)warning|error|failed", finished.stdout), finished.stdout
    return finished.stdout


def by_pdal(path, *options):
    """The fields as PDAL reads them. It leaves its metadata in pdal.json."""
    options = (*options, "--writers.text.precision=12", "--metadata=pdal.json")
    run_program("pdal", "--verbose=warning", "translate", path, "pdal.csv", *options)
    table = np.genfromtxt("pdal.csv", delimiter=",", names=True, ndmin=1)
    return {name.lower(): table[name] for name in table.dtype.names}
