"""`install` changes a whole process, so each case has its own."""

import pytest
from support.scripts import python

from spcli import SpcliError, compat

pytestmark = pytest.mark.slow


def printed_by(code):
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_every_form_of_import_gives_spclis_also_in_a_child():
    printed = printed_by("""
import sys, subprocess, spcli.compat
spcli.compat.install()
spcli.compat.install()
assert "torch" not in sys.modules and "numpy" not in sys.modules
import spconv.pytorch as spconv
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.utils import PointToVoxel
from spconv.utils import Point2VoxelCPU3d
from cumm import tensorview
import spconv as top
assert issubclass(spconv.SubMConv3d, SparseConvolution) and top.pytorch is spconv
print(top.__version__, spconv.SubMConv3d.__module__)
from spconv.pytorch.quantization.intrinsic.modules import SpconvReLUNd
from spconv.__version__ import __version__
import spconv.pytorch.hash, spconv.ops, cumm.gemm.layout
assert top.__version__ == __version__
try:
    import spconv.pytorch.nonsense
except ImportError as error:
    print(error, flush=True)
subprocess.run([sys.executable, "-c", "import cumm; print(cumm.__spec__.origin)"], check=True)
""")
    assert printed[0] == "2.3.8 spcli.compat.spconv.conv"
    assert printed[1].startswith("spconv.pytorch.nonsense is not supported by spcli")
    assert printed[2] == "spcli"


def test_only_install_hides_the_real_library_and_never_half_of_it():
    pytest.importorskip("spconv")
    printed = printed_by("""
import spcli.compat, cumm
print(cumm.__spec__.origin)
try:
    spcli.compat.install()
except spcli.SpcliError as error:
    print(error)
""")
    assert printed[0].endswith("__init__.py")
    assert printed[1] == "the real cumm has been imported already"


def test_an_unknown_version_is_refused():
    with pytest.raises(SpcliError, match="torchsparse='3' is not supported"):
        compat.install(torchsparse="3")


@pytest.mark.parametrize(
    ("stated", "count"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")],
)
def test_openmp_spins_briefly_unless_the_user_has_chosen(monkeypatch, stated, count):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in stated.items():
        monkeypatch.setenv(name, value)
    code = "import os, spcli.compat; spcli.compat.install(); print(os.getenv('GOMP_SPINCOUNT'))"
    assert printed_by(code) == [count]
