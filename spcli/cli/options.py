"""Arguments and options that several commands share, so that they read alike in all."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spcli.errors import SpcliError, located

if TYPE_CHECKING:
    from spcli.cli.delivery_options import DeliveryOptions
    from spcli.inputs.reader import CloudReader
    from spcli.model import CompiledModel
    from spcli.outputs.kind import OutputKind

ConfigArgument = Annotated[
    str,
    Argument(
        metavar="CONFIG", help="A YAML file, a libspconv .onnx, or a preset: see `spcli describe`."
    ),
]
InputArguments = Annotated[
    list[str],
    Argument(
        metavar="INPUT",
        help="Clouds, tensor files, folders, globs, sample:street or "
        "random:shape=64x64,batch=10,channels=64,density=1.",
    ),
]
CloudArguments = Annotated[
    list[str], Argument(metavar="CLOUD", help="Clouds, folders, globs or sample:street.")
]
Json = Annotated[bool, Option("--json", help="Report as one JSON object.")]
Output = Annotated[
    Path | None,
    Option(
        "--output",
        "-o",
        metavar="OUT",
        help="For one input a file: .npz, or a cloud such as .laz. For several, a folder.",
    ),
]
FileFormat = Annotated[
    str | None,
    Option("--format", metavar="EXT", help="The extension of a folder's outputs.  [default: npz]"),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY.PATH=VALUE", help="Change a value of the config. Repeatable."),
]
WeightsOption = Annotated[
    Path | None,
    Option("--weights", "-w", metavar="FILE", help="A torch checkpoint, or native weights."),
]
Seed = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Without a weights file, draw random weights from this seed. Tensors default to 0; "
        "classes and boxes need it stated.",
    ),
]
TrustInput = Annotated[
    bool,
    Option(
        "--trust-input",
        help="Run on an input that the model was not trained for, such as features out of range.",
    ),
]
DeviceName = Annotated[
    str, Option("--device", metavar="DEVICE", help="cpu, cpu:ISA such as cpu:avx2, cuda or cuda:N.")
]
Threads = Annotated[
    int | None, Option(metavar="N", help="CPU threads.  [default: the processors available]")
]


@dataclass(frozen=True)
class ModelOptions:
    weights: WeightsOption = None
    seed: Seed = None
    device: DeviceName = "cpu"
    precision: Annotated[
        str | None,
        Option(
            metavar="TYPE",
            help="fp32, fp16, bf16, or int8 after `spcli quantize`.  [default: fp32]",
        ),
    ] = None
    threads: Threads = None
    overrides: Overrides = None

    def load(
        self, config: str, allow_untraced: bool = False, trust_input: bool = True
    ) -> "CompiledModel":
        """Commands that judge the engine, and not the model, trust every input."""
        from spcli.backends.devices import open_device
        from spcli.data.precision import device_precision
        from spcli.model import CompiledModel, Network

        network = Network.load(
            config, self.weights, self.seed, self.overrides or (), allow_untraced
        )
        device = open_device(self.device, self.threads)
        stated = None if self.precision is None else device_precision(self.precision)
        return CompiledModel(network, device, stated, trust_input)


@dataclass(frozen=True)
class LabelOptions:
    channels: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[:0,1]",
            help="Put a layer's values on the points, not classes. Repeatable.",
        ),
    ] = None
    label_field: Annotated[
        str | None, Option(metavar="NAME", help="The field for classes.  [default: classification]")
    ] = None
    relabel_box: Annotated[
        str | None,
        Option(
            metavar="BOX",
            help="Relabel only inside xmin,ymin,xmax,ymax, or six numbers with z. Other points "
            "keep their classes, and give context.",
        ),
    ] = None
    relabel_all: Annotated[
        bool,
        Option(
            "--relabel-all",
            help="Also replace the classes that the model cannot give, such as water. For noise "
            "and withheld points, see --keep-classes.",
        ),
    ] = False
    height_above_ground: Annotated[
        bool,
        Option(
            "--height-above-ground",
            help="Add each point's height above the ground as a field, in the unit of its z.",
        ),
    ] = False

    def output_kind(
        self, model: "CompiledModel", suffix: str, taps: Sequence[str], delivery: "DeliveryOptions"
    ) -> "OutputKind":
        from spcli.inputs.adjust import checked_box
        from spcli.io.matrix import parse_numbers
        from spcli.outputs.kinds import kind_for_run
        from spcli.outputs.labels import Delivery

        box = None
        if self.relabel_box is not None:
            with located("--relabel-box"):
                box = tuple(checked_box(parse_numbers(self.relabel_box), "list").tolist())
        layout, adds_height = delivery.layout(suffix), self.height_above_ground
        demands = Delivery(delivery.adds_fields, box, layout, self.relabel_all, adds_height)
        channels = self.channels or ()
        return kind_for_run(model.network, suffix, taps, channels, self.label_field, demands)


@dataclass(frozen=True)
class CloudOptions:
    fields: Annotated[
        str | None,
        Option(metavar="x,y,z,...", help="The columns of a file without a header; _ skips one."),
    ] = None
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="The type of a .bin's values.  [default: float32]")
    ] = None
    field: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=EXPR",
            help="Supply or rescale a field: time=0, 'intensity=reflectivity/255'. Repeatable.",
        ),
    ] = None
    transform: Annotated[
        str | None,
        Option(metavar="MATRIX", help="A 4x4 matrix: 16 numbers row by row, or a file of them."),
    ] = None
    recenter: Annotated[
        bool, Option("--recenter", help="Then move the median point to the origin.")
    ] = False
    crop: Annotated[
        str | None,
        Option(metavar="BOX", help="Then keep only xmin,ymin,xmax,ymax, or six numbers with z."),
    ] = None
    remove_outliers: Annotated[
        bool, Option("--remove-outliers", help="Then drop stray points, with Open3D.")
    ] = False
    normals: Annotated[bool, Option("--normals", help="Then estimate nx, ny, nz, with Open3D.")] = (
        False
    )
    keep_classes: Annotated[
        str | None,
        Option(
            metavar="CODES|none",
            help="LAS classes, such as 9,17, that keep their class and still give context. With 2, "
            "no other point becomes ground. With none, even noise and withheld points change.",
        ),
    ] = None
    units: Annotated[
        str | None,
        Option(
            metavar="UNIT",
            help="The coordinates' unit: m, cm, mm, km, in, ft or us-ft. Give two for xy,z.",
        ),
    ] = None
    crs: Annotated[
        str | None,
        Option(
            "--crs",
            metavar="EPSG:N|WKT",
            help="The CRS that the coordinates are in. The file's coordinates do not change.",
        ),
    ] = None
    decimal: Annotated[
        str | None,
        Option(metavar="MARK", help="A text file's decimal mark, where it is ambiguous."),
    ] = None
    topic: Annotated[str | None, Option(metavar="NAME", help="A bag's topic of clouds.")] = None
    frame: Annotated[int | None, Option(min=0, metavar="N", help="One frame of a bag, from 0.")] = (
        None
    )

    def reader(self) -> "CloudReader":
        from spcli.data.crs import stated_crs
        from spcli.data.units import parse_units
        from spcli.inputs.adjust import checked_box, checked_transform
        from spcli.inputs.expression import Expression
        from spcli.inputs.reader import CloudReader
        from spcli.io.matrix import parse_numbers, read_matrix

        supplied = pairs("--field", self.field, "NAME=EXPR, such as time=0")
        for name, text in supplied.items():
            with located(f"--field {name}"):
                Expression(text)
        with located("--transform"):
            matrix = (
                None if self.transform is None else checked_transform(read_matrix(self.transform))
            )
        with located("--crop"):
            box = None if self.crop is None else checked_box(parse_numbers(self.crop))
        if self.units is not None:
            parse_units(self.units)
        return CloudReader(
            names=self.fields,
            dtype=self.dtype,
            fields=supplied,
            transform=matrix,
            recenter=self.recenter,
            crop=box,
            remove_outliers=self.remove_outliers,
            normals=self.normals,
            units=self.units,
            crs=None if self.crs is None else stated_crs(self.crs).wkt,
            decimal=self.decimal,
            topic=self.topic,
            frame=self.frame,
            kept_classes=_class_codes(self.keep_classes),
        )


def _class_codes(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return ()
    if text.strip().lower() == "none":
        return None
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,3}", word) and int(word) < 256 for word in words):
        raise SpcliError(f"--keep-classes {text} is not a list of codes from 0 to 255, or none")
    return tuple(sorted({int(word) for word in words}))


def pairs(flag: str, assignments: list[str] | None, form: str) -> dict[str, str]:
    found = {}
    for assignment in assignments or ():
        name, _, value = (part.strip() for part in assignment.partition("="))
        if not name or not value:
            raise SpcliError(f"{flag} {assignment} is not {form}")
        if name in found:
            raise SpcliError(f"{flag} is given twice for '{name}'")
        found[name] = value
    return found


def check_picture(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SpcliError(f"{path}: a picture is a .png, .svg or .pdf file")


def as_command(function: Callable[..., int | None]) -> Callable[..., int | None]:
    """Show typer each dataclass parameter as its fields. A command returns its exit code."""
    groups: dict[str, Any] = {}
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        members = [parameter]
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(
            parameter.annotation
        ):
            groups[parameter.name] = parameter.annotation
            members = list(inspect.signature(parameter.annotation).parameters.values())
        parameters += [member.replace(kind=inspect.Parameter.KEYWORD_ONLY) for member in members]

    @functools.wraps(function)
    def command(**values: Any) -> int | None:
        for name, group in groups.items():
            values[name] = group(*(values.pop(member.name) for member in dataclasses.fields(group)))
        return function(**values)

    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
