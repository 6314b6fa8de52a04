"""capture respects what the user changed: in the model's modules, and in an earlier draft."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from support.capturing import assert_traced, captured, drafted_ops

import spcli

spconv = pytest.importorskip("spconv.pytorch")


def conv(kind=spconv.SubMConv3d):
    return spconv.SparseSequential(kind(3, 4, 3)).train()


def names():
    return sorted(path.name for path in Path().glob("dump.*"))


def test_an_unedited_draft_is_replaced_in_silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error", spcli.SpcliWarning)
        captured(conv())
        captured(conv())
    assert names() == ["dump.npz", "dump.safetensors", "dump.yaml"]


@pytest.mark.parametrize("edit", [lambda t: t + "# Mine\n", lambda t: "description: mine\n" + t])
def test_an_edited_draft_is_kept(edit):
    model, draft = conv(), Path("dump.yaml")
    for number in (1, 2):
        captured(model)
        draft.write_text(edited := edit(draft.read_text()))
        with pytest.warns(spcli.SpcliWarning, match=f"kept as .*dump.kept-{number}.yaml"):
            captured(model)
        assert Path(f"dump.kept-{number}.yaml").read_text() == edited != draft.read_text()


def test_a_kept_draft_keeps_its_own_weights():
    captured(conv())
    Path("dump.yaml").write_text("# Mine\n" + Path("dump.yaml").read_text())
    tensor = spcli.SparseTensor([[0, 1, 1, 1]], np.ones((1, 3), np.float32))
    before = spcli.Model.load("dump.yaml").run(tensor)["0"].features
    with pytest.warns(spcli.SpcliWarning, match="kept as"):
        captured(conv())
    kept, new = (spcli.Model.load(f).run(tensor)["0"] for f in ("dump.kept-1.yaml", "dump.yaml"))
    assert np.array_equal(kept.features, before)
    assert not np.array_equal(new.features, before)


def test_a_checkpoint_with_the_name_of_the_weights_is_kept():
    Path("dump.safetensors").write_bytes(b"trained for a week")
    with pytest.warns(spcli.SpcliWarning, match="kept as"):
        captured(conv())
    assert Path("dump.kept-1.safetensors").read_bytes() == b"trained for a week"


def test_a_hook_on_a_sparse_layer_is_traced():
    model = conv()
    model[0].register_forward_hook(lambda m, x, y: y.replace_feature(y.features.sigmoid()))
    assert_traced(model, "subm_conv", "sigmoid")


def test_a_subclass_that_computes_something_else_is_not_drafted_as_its_base():
    class Standardized(spconv.SubMConv3d):
        def _conv_forward(self, training, input, weight, *rest, **more):
            return super()._conv_forward(training, input, weight / weight.std(), *rest, **more)

    class Unchanged(spconv.SubMConv3d):
        def forward(self, x):
            return super().forward(x)

    assert_traced(conv(Unchanged), "subm_conv")
    with pytest.warns(spcli.SpcliWarning, match="could not be traced: Standardized"):
        captured(conv(Standardized))
    assert drafted_ops() == ["untraced"]


def test_spconvs_max_pool_of_negative_values_is_drafted_with_a_relu():
    assert_traced(spconv.SparseSequential(*conv(), spconv.SparseMaxPool3d(2)))
    assert drafted_ops() == ["subm_conv", "max_pool", "relu"]
