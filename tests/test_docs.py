"""The docs' commands and configs do what the docs show."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("config", [text for _, text in blocks("docs/configs.md", "yaml")])
def test_the_example_configs_are_valid(cli, config):
    Path("net.yaml").write_text(config)
    assert cli("describe", "net.yaml", "--json").json["parameters"] > 0


def test_the_python_example():
    ((_, code),) = blocks("docs/commands.md", "python")
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_readmes_first_command_and_the_one_that_ci_runs():
    (_, first), (_, tests) = blocks("README.md", "sh")[:2]
    assert shell(first[first.index("spcli run") :])[0] == 0
    assert tests.strip() in (ROOT / ".ci/run").read_text()


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", t.replace(" ", "-")) for t in titles], (
                    page,
                    anchor,
                )
