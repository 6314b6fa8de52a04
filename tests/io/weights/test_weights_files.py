import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support.networks import write_config

import spcli
from spcli.io.weights.files import read_weights
from spcli.io.weights.torch_files import read_torch_file

WEIGHT = torch.tensor([[1.5, -2, 3], [0.25, 5, -6]])
SAVERS = {
    "w.safetensors": safetensors.torch.save_file,
    "zip.pth": torch.save,
    "legacy.pth": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


def save(state, path):
    try:
        SAVERS[path](state, path)
    except KeyError:
        pytest.skip("this torch or safetensors cannot write the type")


def load(path):
    layer = {"name": "a", "op": "linear", "out": 2}
    return spcli.Model.load(write_config([layer], input={"channels": 3, "axes": 2}), path)


def weight_of(model):
    return model.run(spcli.SparseTensor([[0, 0, y] for y in range(3)], np.eye(3)))["a"].features.T


@pytest.mark.parametrize("path", SAVERS)
@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn])
def test_an_unused_tensor_may_have_any_type(path, dtype):
    save({"a.weight": WEIGHT.bfloat16(), "other": torch.ones(5).to(dtype)}, path)
    with pytest.warns(spcli.SpcliWarning, match="does not use 1 keys: other"):
        np.testing.assert_array_equal(weight_of(pickle.loads(pickle.dumps(load(path)))), WEIGHT)


@pytest.mark.parametrize("path", SAVERS)
def test_a_used_tensor_of_an_unsupported_type_is_named(path):
    save({"a.weight": WEIGHT.to(torch.float8_e4m3fn)}, path)
    with pytest.raises(spcli.SpcliError, match=r"(?i)'a.weight': .*type f.*8_e4m3"):
        load(path)
    save({"a": torch.tensor([1, 65_535]).to(torch.uint16)}, path)
    assert read_weights(Path(path)).read("a").tolist() == [1, 65_535]


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="an older torch")
def test_checksums_may_be_off():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a.weight": WEIGHT}, "off.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    np.testing.assert_array_equal(weight_of(load("off.pth")), WEIGHT)


def test_checksums_are_checked():
    torch.save({"a.weight": WEIGHT}, "on.pth")
    values = WEIGHT.numpy().tobytes()
    Path("on.pth").write_bytes(Path("on.pth").read_bytes().replace(values, values[::-1]))
    with pytest.raises(spcli.SpcliError, match=r"damaged: .* fails its checksum"):
        load("on.pth")


def test_a_checkpoint_that_was_zipped_again_with_compression():
    torch.save({"a.weight": WEIGHT}, "w.pth")
    with (
        zipfile.ZipFile("w.pth") as old,
        zipfile.ZipFile("z.pth", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    np.testing.assert_array_equal(weight_of(load("z.pth")), WEIGHT)


def test_only_a_file_that_is_too_short_is_called_cut_short():
    for path in ("zip.pth", "legacy.pth"):
        SAVERS[path]({"a.weight": WEIGHT}, path)
        Path(path).write_bytes(Path(path).read_bytes()[:-9])
        with pytest.raises(spcli.SpcliError, match="cut short"):
            load(path)
    with zipfile.ZipFile("odd.pth", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x09.")
    with pytest.raises(spcli.SpcliError, match="unsupported pickle protocol") as refusal:
        load("odd.pth")
    assert "damaged" not in str(refusal.value) and "cut" not in str(refusal.value)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_numpy_arrays_in_a_torch_file(protocol, zipped):
    arrays = {
        "plain": np.arange(200, 206, dtype=np.uint8).reshape(2, 3),
        "fortran": np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)),
        "turned": np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2),
        "strided": np.arange(12)[::3],
        "empty": np.zeros((0, 3)),
    }
    others = {"text": np.array(["a"]), "objects": np.array([{}, 1]), "scalar": np.float32(1)}
    torch.save(
        arrays | others, "a.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    found = read_torch_file(Path("a.pth"))
    assert found.keys() == arrays.keys()
    for key, array in arrays.items():
        np.testing.assert_array_equal(found[key].read(), array)
