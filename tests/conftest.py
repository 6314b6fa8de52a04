import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from spcli.cli.main import main

pytest.register_assert_rewrite("support")


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class CommandLine:
    """Runs `spcli` in this process, in an empty folder."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def __call__(self, *arguments, code=0):
        self._monkeypatch.setattr(sys, "argv", ["spcli", *map(str, arguments)])
        self._capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stopped:
            main()
        signal.signal(signal.SIGTERM, handler)
        finished = Finished(stopped.value.code or 0, *self._capsys.readouterr())
        assert code in (None, finished.code), finished.out + finished.err
        return finished

    def refuses(self, *arguments, says):
        """The command exits with 2, says all of `says`, and leaves no file behind."""
        before = set(Path().rglob("*"))
        finished = self(*arguments, code=2)
        for words in says:
            assert words in finished.err
        assert set(Path().rglob("*")) == before
        return finished


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _dense_by_default(monkeypatch):
    """So that the tests of diff mean the same on a machine with a GPU."""
    monkeypatch.setattr("spcli.diff.sides.gpu_devices", list)


@pytest.fixture
def cli(monkeypatch, capsys):
    return CommandLine(monkeypatch, capsys)


_DATA = os.environ.get("SPCLI_TEST_DATA") and Path(os.environ["SPCLI_TEST_DATA"]).resolve()


@pytest.fixture
def outside():
    """The folder with real scans and reference results, which is not part of the project."""
    if not _DATA:
        pytest.skip("SPCLI_TEST_DATA is not set")
    return _DATA
