from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import CloudOptions, ConfigArgument, DeviceName, Json, Overrides, Threads
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.model import Network

Labelled = Annotated[
    list[str],
    Argument(
        metavar="DATA", help="Labelled clouds, folders or globs. Each is drawn equally often."
    ),
]
Folder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder for the model.")]
Validate = Annotated[
    list[str] | None,
    Option(metavar="DATA", help="Score on this, and keep the best weights. Repeatable."),
]
Steps = Annotated[int | None, Option(min=1, metavar="N", help="[default: the config's, or 1000]")]
Start = Annotated[
    str | None,
    Option(
        "--weights", "-w", metavar="START", help="A checkpoint or a trained preset to start from."
    ),
]
LabelField = Annotated[
    str | None,
    Option(metavar="NAME", help="The field with the true classes.  [default: classification]"),
]


def train(
    config: ConfigArgument,
    data: Labelled,
    *,
    target: Folder,
    validate: Validate = None,
    steps: Steps = None,
    start: Start = None,
    label_field: LabelField = None,
    seed: Annotated[int, Option(metavar="N", help="For new weights and for the crops.")] = 0,
    force: Annotated[bool, Option("--force", help="Replace the model in DIR.")] = False,
    device: DeviceName = "cpu",
    threads: Threads = None,
    overrides: Overrides = None,
    clouds: CloudOptions,
    as_json: Json = False,
) -> None:
    """Train a config with classes on labelled clouds, or tune a trained one.

    It writes DIR/model.yaml and DIR/model.safetensors, for `spcli run DIR/model.yaml`. It saves as
    it goes, and the same command resumes it.

    \b
    Examples:
      spcli train airborne my_tiles/ --validate held_out/ -o tuned/
      spcli train street sweeps/ --set weights=null --steps 5000 -o from_scratch/
      spcli train my_classes.yaml tiles/ -w airborne -o mine/
    """
    from spcli.backends.devices import open_device
    from spcli.io.files import guard_writes, note_inputs
    from spcli.training import folder, loop

    changes = [*(overrides or ()), *([f"training.steps={steps}"] if steps else [])]
    starting, reader = _starting_files(start), clouds.reader()
    network = _network(config, starting[0] if starting else None, seed, changes)
    groups = [reader.sources([argument]).items for argument in data]
    held_out = reader.sources(validate).items if validate else []
    note_inputs(filter(None, starting))
    guard_writes([target / name for name in folder.FILES])
    given, backend = loop.Data(groups, held_out, reader, label_field), open_device(device, threads)
    trained = loop.train(network, given, target, backend, force)
    assert network.config.classes is not None
    best, names = trained.history.best, network.config.classes.names
    ious = best["iou"] if best else [None] * len(names)
    report = {
        "config": config,
        "model": str(target / folder.CONFIG),
        "curves": str(target / folder.CURVES),
        "steps": len(trained.history.losses),
        "resumed_at": trained.resumed_at,
        "best_step": best and best["step"],
        "mean_iou": best and best["mean_iou"],
        "classes": [
            {"name": name, "points": int(points), "iou": iou}
            for name, points, iou in zip(names, trained.points, ious, strict=True)
        ],
        "validations": trained.history.validations,
    }
    (output.print_json if as_json else _print_summary)(report)


def _starting_files(start: str | None) -> list[Path]:
    """The weights to start from, and after them any config that names them."""
    from spcli.config.extends import presets
    from spcli.interop.configs import load_config

    if start is None or not (start in presets() or start.endswith((".yaml", ".yml"))):
        return [] if start is None else [Path(start)]
    if (config := load_config(start)).weights is None:
        raise SpcliError(f"-w {start}: that config has no trained weights")
    return [config.weights, *config.files]


def _network(config: str, weights: Path | None, seed: int, overrides: list[str]) -> "Network":
    from spcli.model import Network

    network = Network.load(config, weights, seed, overrides)
    if network.config.classes is None:
        raise SpcliError(
            f"{config} has no 'classes', so there is nothing to train",
            "Add them, such as classes: {names: [ground, other], truth: [[2], [1, 6]]}.",
        )
    network.config.grid_for("the training data")
    return network


def _print_summary(report: dict[str, Any]) -> None:
    rows = [
        (each["name"], f"{each['points']:,}", None if each["iou"] is None else f"{each['iou']:.3f}")
        for each in report["classes"]
    ]
    output.print_table(("class", "training points", "validation IoU"), rows)
    output.say()
    if report["resumed_at"]:
        output.say(f"Resumed after step {report['resumed_at']:,} of {report['steps']:,}.")
    if report["best_step"] is not None:
        output.say(
            f"Kept the weights of step {report['best_step']:,}, "
            f"whose mean IoU is {report['mean_iou']:.3f}."
        )
    if report["best_step"] == 0:
        output.say("No step scored better than the starting weights. Try more steps or more data.")
    output.say(f"Wrote {report['model']} and its weights. The curves are in {report['curves']}.")
