"""The commands in the pages on detectors and sweeps run as they are written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from support.detectors import SWEEP_TIMES, record_drive, sweep_at, vehicle_at

from spcli import nn

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")
@pytest.mark.parametrize(("page", "preset"), [("detectors", "second"), ("sweeps", "centerpoint")])
def test_a_pages_examples(cli, page, preset):
    Path("sweeps").mkdir()
    for number, seconds in enumerate(SWEEP_TIMES[:2]):
        sweep_at(seconds).tofile(f"sweeps/{number}.bin")
    np.savetxt("poses.txt", [[seconds, *vehicle_at(seconds)[1]] for seconds in SWEEP_TIMES[:2]])
    (sweep_at(0) / np.float32([1, 1, 1, 4])).tofile("scan.bin")
    record_drive("drive.bag")
    torch.save(nn.Network(f"{preset}_detector").state_dict(), "model.pth")
    blocks = re.findall(
        r"^```(sh|python)\n(.*?)^```", (DOCS / f"{page}.md").read_text(), re.M | re.S
    )
    assert blocks
    for language, block in blocks:
        if language == "python":
            exec(block, {})
        for command in block.splitlines() if language == "sh" else ():
            cli(*shlex.split(command)[1:])
