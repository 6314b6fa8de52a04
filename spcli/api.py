"""`spcli.Model`: a config and its weights, ready to run on a device."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Self, Unpack

from spcli.backends.devices import open_device
from spcli.data.boxes import BoxRecord
from spcli.data.cloud import PointCloud
from spcli.data.precision import device_precision
from spcli.data.tensor import SparseTensor
from spcli.detection.detector import detect, head_of
from spcli.detection.frames import in_cloud_frame
from spcli.inputs.voxelize import Voxels
from spcli.io.files import PathLike
from spcli.io.weights.files import write_weights
from spcli.model import CompiledModel, Network

if TYPE_CHECKING:
    from spcli.diff.declared import TheirKeywords
    from spcli.diff.report import DiffReport
    from spcli.io.tensors.saved import Saved


class Model:
    """Make one with `Model.load`. Several threads may use it, and on a CPU it survives a fork."""

    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled = compiled

    @classmethod
    def load(
        cls,
        config: PathLike,
        weights: PathLike | None = None,
        device: str = "cpu",
        precision: str | None = None,
        threads: int | None = None,
        *,
        seed: int | None = None,
        overrides: Sequence[str] = (),
        trust_input: bool = False,
    ) -> Self:
        """Load a YAML config, a preset by name, or an ONNX graph in libspconv's dialect.

        Weights come from `weights` (native, or a torch checkpoint), else from the config's
        `weights:`, else from `seed`. Each of `overrides` is "key.path=value". "int8" needs
        weights from `spcli quantize`, and is the default for an int8 graph of libspconv.
        """
        network = Network.load(config, weights, seed, overrides)
        stated = None if precision is None else device_precision(precision)
        return cls(CompiledModel(network, open_device(device, threads), stated, trust_input))

    @property
    def device(self) -> str:
        """The device with its instruction set, such as `cpu:avx2`."""
        return self._compiled.device.name

    @property
    def seeded(self) -> bool:
        """Whether the weights are random, rather than from a file."""
        return self._compiled.network.seeded

    def voxelize(self, cloud: PointCloud) -> Voxels:
        return self._compiled.voxelize(cloud)

    def run(self, tensor: SparseTensor, taps: Iterable[str] = ()) -> dict[str, SparseTensor]:
        """Return the config's outputs, and the layers or blocks named in `taps` (or "all")."""
        return self._compiled.run(tensor, taps).tensors

    def run_on_device(
        self, tensor: SparseTensor, taps: Iterable[str] = ()
    ) -> dict[str, tuple[Any, Any]]:
        """As `run`, but each result is a pair of coordinates and features that is not downloaded.

        On a GPU they have `__cuda_array_interface__`, for `torch.as_tensor` or `cupy.asarray`.
        """
        return self._compiled.run_on_device(tensor, taps)

    def detect(self, cloud: PointCloud) -> list[BoxRecord]:
        """Return a detector's boxes, each a dict as in the JSON that `spcli run` writes.

        They are in the cloud's own units, and in the frame that it had before `adjust_cloud`.
        """
        head_of(self._compiled.config)
        self._compiled.network.require_weights("boxes")
        found = detect(self._compiled, self.voxelize(cloud).tensor).detections
        return in_cloud_frame(found, cloud).boxes.records()

    def diff(
        self,
        tensor: SparseTensor,
        against: "Saved | None" = None,
        *,
        taps: Iterable[str] = (),
        grad: bool = False,
        **theirs: "Unpack[TheirKeywords]",
    ) -> "DiffReport":
        """Judge each layer against another side, as `spcli diff` does.

        `against` is "dense", "spconv", a device, a precision, or saved tensors in any form that
        `spcli.compare` takes. The keywords in `theirs` are also those of `spcli.compare`.
        """
        from spcli.diff.api import diff

        return diff(self._compiled, tensor, against, taps, grad, theirs)

    def save_weights(self, path: PathLike) -> None:
        """Write the weights in use as native `.safetensors` or `.npz`."""
        write_weights(Path(path), self._compiled.stated_program().weights)
