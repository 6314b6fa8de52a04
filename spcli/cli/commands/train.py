from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.cli.options import (
    CloudOptions,
    ConfigArgument,
    DeviceName,
    Json,
    Overrides,
    Threads,
    TrustInput,
)
from spcli.cli.truth_options import Ignore
from spcli.errors import listing

if TYPE_CHECKING:
    from spcli.training.loop import TrainingReport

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
TrustLabels = Annotated[
    bool,
    Option(
        "--trust-labels",
        help="Tune on the labels as they stand, even if the model forgets the classes they lack.",
    ),
]
Force = Annotated[
    bool, Option("--force", help="Start again, and replace the model in DIR once that succeeds.")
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
    ignore: Ignore = None,
    trust_input: TrustInput = False,
    trust_labels: TrustLabels = False,
    seed: Annotated[int, Option(metavar="N", help="For new weights and for the crops.")] = 0,
    force: Force = False,
    device: DeviceName = "cpu",
    threads: Threads = None,
    overrides: Overrides = None,
    clouds: CloudOptions,
    as_json: Json = False,
) -> None:
    """Train a config with classes on labelled clouds, or tune a trained one.

    The result is DIR/model.yaml with DIR/model.safetensors, for `spcli run DIR/model.yaml`. After a
    crash or a kill, the same command resumes.

    \b
    Examples:
      spcli train airborne my_tiles/ --validate held_out/ -o tuned/
      spcli train street sweeps/ --set weights=null --steps 5000 -o from_scratch/
      spcli train my_classes.yaml tiles/ -w airborne -o mine/
    """
    from spcli.backends.devices import open_device
    from spcli.training import loop
    from spcli.training.start import load_start

    changes = [*(overrides or ()), *([f"training.steps={steps}"] if steps else [])]
    network, trained = load_start(config, start, seed, changes, None if force else target)
    labelled = loop.TrainingData(
        data, validate or (), clouds.reader(), label_field, ignore or (), trust_input, trust_labels
    )
    report = loop.train(network, trained, labelled, target, open_device(device, threads), force)
    (output.print_json if as_json else _print_summary)(report)


def _print_summary(report: "TrainingReport") -> None:
    start = report["start_mean_iou"]
    titles, shown = ("starting IoU>", "best IoU>"), slice(1 if start is None else 0, None)
    rows = []
    for each in report["classes"]:
        ious = [None if iou is None else f"{iou:.3f}" for iou in (each["start_iou"], each["iou"])]
        rows.append((each["name"], each["points"], *ious[shown]))
    output.print_table(("class", "training points>", *titles[shown]), rows)
    output.say()
    if held := [each["name"] for each in report["classes"] if each["held"]]:
        output.say(f"The data lacks {listing(held)}. The starting model's answers stood in.")
    if report["resumed_at"]:
        output.say(f"Resumed after step {report['resumed_at']:,} of {report['steps']:,}.")
    if report["best_step"] is not None:
        output.say(
            f"Kept the weights of step {report['best_step']:,}, "
            f"whose mean IoU is {report['mean_iou']:.3f}."
            + ("" if start is None else f" The starting weights had {start:.3f}.")
        )
    if report["best_step"] == 0:
        output.say("No step scored better than the starting weights. Try more steps or more data.")
    output.say(f"Wrote {report['model']} and its weights. The curves are in {report['curves']}.")
