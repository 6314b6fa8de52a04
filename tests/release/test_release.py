"""A program written against a release keeps working. The pinned files are never rewritten."""

import json
from pathlib import Path

import pytest
from release import interface


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_python_names_take_the_released_arguments(released):
    current = interface.python_names()
    assert released["python"].keys() <= current.keys()
    for name, parameters in released["python"].items():
        if parameters is None:
            continue
        positional = [p for p in parameters if p[1] != "KEYWORD_ONLY"]
        assert current[name][: len(positional)] == positional, name
        assert all(p in current[name] for p in parameters), name
        added = [p for p in current[name] if p not in parameters]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), name


def test_commands_take_the_released_flags(released):
    current = interface.flags()
    for command, flags in released["flags"].items():
        assert set(flags) <= set(current[command]), command


def test_reports_hold_the_released_keys(released):
    current = interface.report_keys()
    for command, keys in released["reports"].items():
        assert set(keys) <= set(current[command]), command


def test_seeded_presets_give_the_released_bits(released):
    assert {name: interface.preset_hash(name) for name in released["presets"]} == released[
        "presets"
    ]
