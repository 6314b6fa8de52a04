"""`spcli.Model`: a config and its weights, ready to run on a device."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike
from typing_extensions import Self, Unpack

from spcli.backends.devices import open_device
from spcli.data.boxes import BoxRecord
from spcli.data.cloud import PointCloud
from spcli.data.precision import device_precision
from spcli.data.tensor import AXIS_NAMES, SparseTensor
from spcli.detection.detector import detect, head_of, in_cloud_frame
from spcli.errors import SpcliError, listing
from spcli.inputs.dataset import Dataset, prepared
from spcli.inputs.voxelize import Voxels
from spcli.io.files import PathLike
from spcli.io.weights.files import write_weights
from spcli.model import CompiledModel, Network

if TYPE_CHECKING:
    from spcli.diff.layout import TheirKeywords
    from spcli.diff.report import DiffReport
    from spcli.io.tensors.dumps import Saved

_IN_MEMORY = "the cloud"  # The source of a cloud that was made in memory.


class Model:
    """A network with its weights, ready to run on a device. Make one with `Model.load`.

    Several threads may use one model, and on a CPU it survives a fork.
    """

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
        """Load a model.

        Args:
            config: A YAML file, a preset's name, or an ONNX graph in libspconv's dialect.
            weights: Native weights or a torch checkpoint. The default is the config's `weights:`,
                and without that the weights are random.
            device: "cpu", "cpu:ISA" such as "cpu:avx2", "cuda" or "cuda:N".
            precision: "fp32", "fp16", "bf16", or "int8" with weights from `spcli quantize`. The
                default is fp32, or int8 for an int8 graph of libspconv.
            threads: CPU threads. The default is all the available processors.
            seed: The seed of random weights. Without it they come from 0, and `detect` refuses.
            overrides: Changes to the config, each "key.path=value".
            trust_input: Accept clouds that the weights were not trained for, such as features
                far outside their range.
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

    def voxelize(self, cloud: PointCloud | ArrayLike) -> Voxels:
        """Turn points into the network's input, as the config's `voxelize` section says.

        Args:
            cloud: A PointCloud, or an array with a row for each point. Its columns are x, y, z,
                and then the other fields that the config's features need, in their order.
        """
        return self._compiled.voxelize(self._as_cloud(cloud))

    def run(self, tensor: SparseTensor, taps: Iterable[str] = ()) -> dict[str, SparseTensor]:
        """Run the network, and return the config's outputs and the taps by name.

        Args:
            tensor: The input, such as `model.voxelize(cloud).tensor`.
            taps: Further layers or blocks to return, or "all".
        """
        return self._compiled.run(_checked_tensor(tensor), taps).tensors

    def run_on_device(
        self, tensor: SparseTensor, taps: Iterable[str] = ()
    ) -> dict[str, tuple[Any, Any]]:
        """As `run`, but each result is a pair of coordinates and features that is not downloaded.

        On a GPU they have `__cuda_array_interface__`, for `torch.as_tensor` or `cupy.asarray`.

        Args:
            tensor: The input.
            taps: Further layers or blocks to return, or "all".
        """
        return self._compiled.run_on_device(_checked_tensor(tensor), taps)

    def detect(self, cloud: PointCloud | ArrayLike) -> list[BoxRecord]:
        """Return a detector's boxes, each a dict as in the JSON that `spcli run` writes.

        Boxes are in the cloud's units, and in the frame that it had before `adjust_cloud`.

        Args:
            cloud: A PointCloud, or an array as `voxelize` takes it.
        """
        head_of(self._compiled.config)
        self._compiled.network.require_weights("boxes")
        cloud = self._as_cloud(cloud)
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

        Args:
            tensor: The input of both sides.
            against: "dense", "spconv", a device, a precision, or saved tensors in any form that
                `spcli.compare` takes. The default is that of `spcli diff`.
            taps: Judge only these layers.
            grad: Judge gradients too.
            theirs: The keywords of `spcli.compare` that describe the other side.
        """
        from spcli.diff.model import diff_tensor

        return diff_tensor(self._compiled, _checked_tensor(tensor), against, taps, grad, theirs)

    def save_weights(self, path: PathLike) -> None:
        """Write the weights in use, in the native layout.

        Args:
            path: A `.safetensors` or `.npz` file.
        """
        write_weights(Path(path), self._compiled.stated_program().weights)

    def _as_cloud(self, points: PointCloud | ArrayLike) -> PointCloud:
        """Give a table's columns, which `PointCloud` numbers, the names that the config uses."""
        cloud = points if isinstance(points, PointCloud) else PointCloud(points)
        config, columns = self._compiled.config, len(cloud.fields)
        grid = config.grid_for(cloud.source)
        used = [name for name in grid.field_names if name not in grid.optional_fields]
        is_table = all(name.startswith("column") for name in list(cloud.fields)[3:])
        if cloud.source != _IN_MEMORY or not is_table or all(map(cloud.field_name, used)):
            return cloud
        stated = config.dataset.columns if config.dataset else ()
        names = stated or tuple(dict.fromkeys([*AXIS_NAMES, *used]))
        if len(names) != columns:
            raise SpcliError(
                f"the cloud has {columns} columns, but {config.source} takes {len(names)} columns: "
                f"{listing(names)}",
                "Or name the columns yourself: spcli.PointCloud({'x': ..., 'y': ..., 'z': ...}).",
            )
        return prepared(cloud, Dataset(columns=names))


def _checked_tensor(tensor: object) -> SparseTensor:
    if not isinstance(tensor, SparseTensor):
        raise SpcliError(
            f"the input is a {type(tensor).__name__}, not a SparseTensor",
            "For points, pass model.voxelize(cloud).tensor.",
        )
    return tensor
