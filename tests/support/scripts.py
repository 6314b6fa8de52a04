"""Running users' scripts in processes of their own."""

import subprocess
import sys
import textwrap
from pathlib import Path


def write_script(source, name="script.py"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))
    return name


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def spcli_exec(*arguments, code=0, **options):
    done = python("-m", "spcli", "exec", *arguments, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done
