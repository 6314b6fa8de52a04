"""`Model.diff` and `spcli.compare`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.diffing import DIFF, OtherEngine, save_dump

import spcli


@pytest.fixture
def engine():
    return OtherEngine()


@pytest.fixture
def model(engine):
    return spcli.Model.load("net.yaml", "saved.npz")


def test_the_report_has_the_facts_of_the_json(cli, engine, model):
    tensors = engine.run({"mid.weight": engine.weights["mid.weight"][:, :, ::-1]})
    del tensors["head"]
    dump = save_dump("dump.npz", tensors)
    printed = cli(*DIFF, "--against", dump, "--json", code=1).json
    report = model.diff(engine.tensor, Path(dump))
    assert report.as_dict().items() <= printed.items()
    assert (report.agrees, report.first_difference) == (False, "mid")
    assert (report["mid"].causes, report.not_compared) == (["kernel_flip"], ["head"])
    assert model.diff(engine.tensor, tensors).tensors == report.tensors

    cli("run", *DIFF[1:], "--tap", "all", "-o", "ours.npz")
    printed = cli("compare", "ours.npz", dump, "--json", code=1).json
    for ours in ("ours.npz", spcli.read_results("ours.npz"), model.run(engine.tensor, "all")):
        assert spcli.compare(ours, tensors).as_dict().items() <= printed.items()


def test_a_side_that_runs(engine, model):
    threads = torch.get_num_threads()
    model = spcli.Model.load("net.yaml", threads=threads + 1)
    report = model.diff(engine.tensor, taps="mid", grad=True)
    assert (report.agrees, report.verdict, report.details) == (
        True,
        "rounding",
        {"against": "dense"},
    )
    assert [t.name for t in report.tensors][:2] == ["mid", "mid.input.grad"]
    assert torch.get_num_threads() == threads
    assert model.diff(engine.tensor, "cpu:portable").verdict == "identical"


def test_tensors_in_any_form(engine, model):
    ours = model.run(engine.tensor)
    coords, values = np.array(ours["head"].coords), np.array(ours["head"].features)
    learnt = torch.tensor(values, requires_grad=True)
    for theirs in (
        ours["head"],
        (coords, values),
        {"head": (torch.tensor(coords).short(), learnt)},
        {"head/coords": coords.tolist(), "head/features": values},
    ):
        assert spcli.compare(ours, theirs).verdict == "identical"
        assert model.diff(engine.tensor, theirs).verdict == "identical"
    assert spcli.compare(ours, (coords, learnt.bfloat16()))["head"].causes == ["bf16"]


def test_options_are_keywords_in_calls_and_in_messages(engine, model):
    ours = model.run(engine.tensor)
    theirs = {"net.head": (ours["head"].coords[:, [0, 3, 2, 1]] * 2, ours["head"].features)}
    theirs["net.head"][0][:, 0] //= 2
    names = {"net.*": "*"}
    assert "their_axes='zyx'" in spcli.compare(ours, theirs, map=names)["head"].mends[0]
    assert spcli.compare(ours, theirs, map=names, their_axes="zyx", their_scale=2).agrees
    with pytest.raises(spcli.SpcliError, match=r"With map=\{'net\.\*': '\*'\}, 1 of them"):
        model.diff(engine.tensor, theirs)
    with pytest.raises(spcli.SpcliError, match="their_batch='middle'"):
        spcli.compare(ours, ours, their_batch="middle")
    with pytest.raises(spcli.SpcliError, match="B: 'head': coords has shape"):
        spcli.compare(ours, {"head": ([0, 0, 0, 0], np.ones((2, 5)))})


@pytest.mark.slow
def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs/diffing.md").read_text()
    exec(page.partition("## In Python")[2].split("```")[1].removeprefix("python"), {})
