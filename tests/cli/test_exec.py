"""`spcli exec` is held against `python` itself."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.scripts import python, spcli_exec, write_script

SHOWS_ITS_SURROUNDINGS = """
    import signal, sys, warnings
    print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.stdin.read())
    print([signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)])
    print({"numpy", "torch"} & set(sys.modules), getattr(sys, "customized", None))
    warnings.warn("careful")
    sys.exit(7) if "--exit" in sys.argv else 1 / 0
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["tools/run.py", "--help", "--shadow", "-m", "--", "a b", ""],
        ["-m", "tools.run", "--exit", "--torchsparse", "9", "-h"],
    ],
)
def test_a_script_meets_what_python_would_give_it(arguments):
    write_script(SHOWS_ITS_SURROUNDINGS, "tools/run.py")
    write_script("import sys; sys.customized = True", "own/sitecustomize.py")
    path = os.pathsep.join(filter(None, ["own", os.environ.get("PYTHONPATH")]))
    options = {"input": "typed", "env": os.environ | {"PYTHONPATH": path}}
    plain = python(*arguments, **options)
    assert plain.returncode in (1, 7)
    assert "set() True" in plain.stdout
    ours = spcli_exec(*arguments, code=plain.returncode, **options)
    assert (ours.stdout, ours.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("flags", [[], pytest.param(["--shadow"], marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_script(flags, number):
    write_script(f"""
        import signal, sys, time
        signal.signal({number:d}, lambda *_: sys.exit(42))
        print("ready", flush=True)
        time.sleep(100)
    """)
    command = [sys.executable, "-m", "spcli", "exec", *flags, "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.wait(60) == 42


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["absent.py"], "absent.py: there is no such script"),
        (["--torchsparse", "3", "script.py"], "Pass 2.1, or 1.4"),
        (["--report", "r.json", "script.py"], "Add --shadow"),
        (["--shadow", "--torchsparse", "1.4", "script.py"], "Leave out --torchsparse"),
        (["--shadow", "--report", "script.py", "script.py"], "overwrite an input"),
        (["--shadow", "--report", "in.json", "script.py", "--data=in.json"], "overwrite an input"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(cli, monkeypatch, arguments, says):
    monkeypatch.delattr(os, "execv")
    write_script("open('ran', 'w')")
    Path("in.json").write_text("{}")
    cli.refuses("exec", *arguments, says=[says])


@pytest.mark.slow
def test_workers_and_children_get_the_same_libraries():
    write_script("""
        import subprocess, sys
        import numpy as np, torch, torchsparse
        import torchsparse.nn as spnn
        from torchsparse.utils.collate import sparse_collate_fn

        class Clouds(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                coords = torch.tensor([[index, 0, 0, 0], [index + 1, 0, 0, 0]], dtype=torch.int32)
                conv = spnn.Conv3d(1, 1, 3).requires_grad_(False)
                conv.kernel.fill_(1)
                summed = conv(torchsparse.SparseTensor(torch.ones(2, 1), coords))
                return {"x": torchsparse.SparseTensor(summed.F, coords[:, :3].numpy())}

        if __name__ == "__main__":
            Clouds()[0]  # The core has run before the fork.
            for method in ("fork", "spawn"):
                (batch,) = torch.utils.data.DataLoader(
                    Clouds(), 2, num_workers=1, collate_fn=sparse_collate_fn,
                    multiprocessing_context=method, timeout=200,
                )
                print(batch["x"].C[:, 3].tolist(), batch["x"].F.sum().item(), flush=True)
            subprocess.run([sys.executable, "-c", "import torchsparse as t; print(t.__version__)"])
    """)
    printed = spcli_exec("--torchsparse", "1.4", "script.py").stdout
    assert printed == "[0, 0, 1, 1] 8.0\n" * 2 + "1.4.0\n"
