"""The docs' commands and configs do what the docs show."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.jobs import write_las

import spcli
from spcli import nn

ROOT = Path(__file__).parent.parent


def blocks(page, *languages):
    text = (ROOT / page).read_text()
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def shell(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command,
        shell=True,
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""},
    )
    return done.returncode, done.stderr if done.returncode > 1 else done.stdout


def plain(text):
    """Without the padding of columns."""
    return re.sub(r"([ ─])\1+", r"\1", text.strip())


@pytest.mark.slow
def test_five_failures():
    for language, block in blocks("docs/five-failures.md", "python", "console"):
        if language == "python":
            subprocess.run([sys.executable, "-c", block], check=True)
            continue
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            code, printed = shell(command)
            pattern = ".*".join(map(re.escape, plain(shown).split("...")))
            assert re.fullmatch(pattern, plain(printed), re.DOTALL), f"{command}\n{printed}"
            assert code == (2 if "error:" in shown else "first difference is" in shown)


@pytest.mark.parametrize(
    "config", [c for page in ("configs", "training") for _, c in blocks(f"docs/{page}.md", "yaml")]
)
def test_the_example_configs_are_valid(cli, config):
    Path("net.yaml").write_text(config)
    assert cli("describe", "net.yaml", "--json").json["parameters"] > 0


@pytest.mark.parametrize(
    "code",
    [c for page in ("commands", "nn", "compat") for _, c in blocks(f"docs/{page}.md", "python")],
)
@pytest.mark.slow
def test_a_python_example(code):
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_readmes_first_command_and_the_one_that_ci_runs():
    (_, first), (_, tests) = blocks("README.md", "sh")[:2]
    assert shell(first[first.index("spcli run") :])[0] == 0
    assert Path("labelled.png").exists()
    assert set(tests.strip().split(" && ")) <= set((ROOT / ".ci/run").read_text().splitlines())


@pytest.mark.parametrize(
    ("page", "preset"),
    [
        ("README.md", "minkunet"),
        ("docs/checkpoints.md", "second"),
        *(
            (f"docs/{name}.md", None)
            for name in ("jobs", "models", "surveys", "training", "evaluating", "diffing", "int8")
        ),
    ],
)
@pytest.mark.slow
def test_a_pages_commands(page, preset):
    """On a piece of the sample. Blocks marked `bash` need more than one machine can give."""
    cloud = spcli.read_cloud("sample:street")
    rows = np.column_stack([cloud.xyz, cloud["intensity"]]).astype(np.float32)
    rows = rows[(np.abs(rows[:, :2] - [7, -1]) < 1.5).all(axis=1)]
    for folder in ("sweeps", "survey"):
        Path(folder).mkdir()
    for path in ("scan.bin", "sweeps/0.bin", "sweeps/1.bin"):
        rows.tofile(path)
    for name, east in (("a", 0), ("b", 3)):
        write_las(
            f"survey/{name}.laz",
            rows,
            corner=(east, 0, 0),
            classification=np.where(rows[:, 2] < -1.5, 2, 6),
        )
    if preset:
        torch.save(nn.Network(preset).state_dict(), "model.pth")
    commands = [text for _, text in blocks(page, "sh") if text.startswith("spcli")]
    # Tests of their own make a capture and an ONNX graph.
    commands = [c for c in "".join(commands).splitlines() if not re.search(r"dump\.yaml|onnx", c)]
    assert commands
    for command in commands:
        code, printed = shell(command)
        assert code == 0, f"{command}\n{printed}"


def test_the_shell_completes_commands_and_options():
    for words, expected in (("spcli vox", "voxelize"), ("spcli run --mos", "--mosaic")):
        asking = f"COMP_WORDS='{words}' COMP_CWORD={words.count(' ')} _SPCLI_COMPLETE=complete_bash"
        assert shell(f"{asking} spcli") == (0, f"{expected}\n")


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", t.replace(" ", "-")) for t in titles], (
                    page,
                    anchor,
                )
