"""No command writes a file that it reads. Each output is made a link to each such file in turn."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.jobs import UNET, outputs, terrain, write_las
from support.networks import write_config

import spcli
from spcli.cli.main import COMMANDS

MODEL = ["net.yaml", "base.yaml", "w.npz"]
SCAN = ["a.bin", "a.label", "m.txt"]
MOVED = "--transform m.txt"
SWEEPS = ["a.bin", "b.bin", "poses.txt", "times.txt", "m.txt"]
POSED = "a.bin b.bin --poses poses.txt --times times.txt --sensor-pose m.txt"

# The command, a file that it writes, and the files that it reads.
CASES = [
    (f"run net.yaml a.bin {MOVED} -o o.npz", "o.npz", MODEL + SCAN),
    ("run net.yaml r.npz -w other.npz -o o.npz", "o.npz", ["r.npz", "other.npz"]),
    (f"run net.yaml {POSED} --sweeps 2 -o o", "o/a.npz", SWEEPS),
    ("run net.yaml a.bin b.bin -o o", "o/manifest.jsonl", ["b.bin"]),
    (
        f"voxelize s.las -c net.yaml {MOVED} -o o.ply",
        "o.ply",
        ["s.las", "s.prj", "m.txt", *MODEL[:2]],
    ),
    (f"convert a.bin o.ply {MOVED}", "o.ply", SCAN),
    ("convert s.las o.ply", "o.ply", ["s.prj"]),
    (f"merge {POSED} -o o.ply", "o.ply", SWEEPS),
    (f"view a.bin {MOVED} -o o.png", "o.png", SCAN),
    ("view a.bin --boxes boxes.json -o o.png", "o.png", ["boxes.json"]),
    ("weights other.npz -c net.yaml -o o.npz", "o.npz", ["other.npz", *MODEL[:2]]),
    (
        f"diff net.yaml a.bin {MOVED} --against r.npz --plot o.png",
        "o.png",
        [*MODEL, *SCAN, "r.npz"],
    ),
    ("compare r.npz q.npz --plot o.png", "o.png", ["r.npz", "q.npz"]),
    (
        f"train net.yaml a.bin --validate b.bin {MOVED} -o o",
        "o/model.safetensors",
        [*MODEL, *SCAN, "b.bin"],
    ),
    (f"quantize net.yaml a.bin {MOVED} -o o.npz", "o.npz", MODEL + SCAN),
    (f"quantize net.yaml {POSED} --sweeps 2 -o o.npz", "o.npz", SWEEPS),
    ("exec --shadow --report o.json script.py", "o.json", ["script.py"]),
]
WRITE_NOTHING = {"evaluate", "info", "describe", "check", "bench", "doctor"}


@pytest.fixture
def files(cli):
    write_config(UNET, "base.yaml", voxelize={"size": 0.5}, classes={"names": list("abcd")})
    spcli.Model.load("base.yaml").save_weights("w.npz")
    Path("net.yaml").write_text("extends: base.yaml\nweights: w.npz")
    for name in ("a.bin", "b.bin"):
        terrain(0, 30).tofile(name)
    np.zeros(30, "<u4").tofile("a.label")
    write_las("s.las", terrain(0, 30))
    identity = "1 0 0 0 0 1 0 0 0 0 1 0\n"
    texts = {"m.txt": identity, "poses.txt": identity * 2, "times.txt": "0\n1\n"}
    texts |= {"s.prj": "", "script.py": "", "boxes.json": '{"format_version": 1, "boxes": []}'}
    for name, text in texts.items():
        Path(name).write_text(text)
    cli("run", "net.yaml", "a.bin", "-o", "r.npz")
    shutil.copy("r.npz", "q.npz")
    shutil.copy("w.npz", "other.npz")
    return outputs(".")


@pytest.mark.parametrize(
    ("command", "written", "reads"), CASES, ids=[c[0].split()[0] for c in CASES]
)
def test_a_command_never_writes_what_it_reads(cli, files, command, written, reads):
    link = Path(written)
    link.parent.mkdir(exist_ok=True)
    for read in reads:
        link.symlink_to(Path(read).absolute())
        refusal = "did not write it" if link.name == "manifest.jsonl" else "overwrite an input"
        cli.refuses(*command.split(), says=[refusal])
        link.unlink()
    assert outputs(".") == files


def test_every_command_has_a_case():
    assert {case[0].split()[0] for case in CASES} | WRITE_NOTHING == set(COMMANDS)
