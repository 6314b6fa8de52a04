"""A program written against a release keeps working. The pinned files are never rewritten."""

import json
from pathlib import Path

import pytest
from release import interface

from spcli.config.extends import editions


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def required(parameters):
    return [word for word, kind, default in parameters if not (default or kind.startswith("VAR"))]


def test_python_names_take_the_released_arguments(released):
    current = interface.python_names()
    assert released["python"].keys() <= current.keys()
    for name, parameters in released["python"].items():
        if parameters is None:
            continue
        now = current[name]
        for place, (word, kind, has_default) in enumerate(parameters):
            if word is not None:
                assert [word, kind, True] in now or [word, kind, has_default] in now, (name, word)
            if kind == "POSITIONAL_OR_KEYWORD" and not has_default:
                assert word in (None, now[place][0]), (name, word)
        order = [word for word, kind, _ in parameters if word and kind == "POSITIONAL_OR_KEYWORD"]
        assert [word for word, _, _ in now if word in order] == order, name
        assert len(required(now)) <= len(required(parameters)), name


def test_commands_take_the_released_flags(released):
    current = interface.flags()
    for command, flags in released["flags"].items():
        assert set(flags) <= set(current[command]), command


def test_reports_hold_the_released_keys(released):
    current = interface.report_keys()
    for command, keys in released["reports"].items():
        assert set(keys) <= set(current[command]), command


def test_seeded_presets_give_the_released_bits(released):
    """Of a preset with several editions, the one that was released."""
    for name, digest in released["presets"].items():
        assert digest in map(interface.preset_hash, editions(name) or [name]), name
