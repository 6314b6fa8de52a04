import time
from dataclasses import replace
from typing import Annotated

from typer import Option

from spcli.cli import output
from spcli.cli.delivery_options import DeliveryOptions
from spcli.cli.jobs import JobOptions, print_results, print_summary, print_written
from spcli.cli.options import (
    CloudOptions,
    ConfigArgument,
    FileFormat,
    InputArguments,
    Json,
    LabelOptions,
    ModelOptions,
    Output,
    TrustInput,
)
from spcli.cli.sweep_options import SweepOptions

Taps = Annotated[
    list[str] | None,
    Option("--tap", metavar="NAME|all", help="Store this layer or block too. Repeatable."),
]
Verbose = Annotated[
    bool, Option("--verbose", help="For one input, also show each layer's sites and time.")
]


def run(
    config: ConfigArgument,
    inputs: InputArguments,
    *,
    target: Output = None,
    file_format: FileFormat = None,
    taps: Taps = None,
    trust_input: TrustInput = False,
    labels: LabelOptions,
    delivery: DeliveryOptions,
    job: JobOptions,
    network: ModelOptions,
    clouds: CloudOptions,
    sweeps: SweepOptions,
    verbose: Verbose = False,
    as_json: Json = False,
) -> int:
    """Run a network on clouds or tensors.

    To an .npz it writes tensors. To a cloud it writes the input's points with their classes. A
    detector writes boxes to a .json or .csv, or as KITTI's labels to a .txt. An .mcap takes all
    frames, as a bag to replay. A job that writes to a folder resumes when it is run again.

    \b
    Examples:
      spcli run street sample:street -o labelled.laz
      spcli run street sweeps/ --format laz -o labelled/
      spcli run minkunet sweeps/ -w model.safetensors -o results/
      spcli run centerpoint scan.pcd.bin --field time=0 --tap conv2 -o out.npz
      spcli run centerpoint_detector drive.mcap --sweeps 10 -w model.pth --format json -o boxes/
      spcli run street survey/ --mosaic --max-memory 2G --format laz -o labelled/
    """
    from spcli.cli import reports
    from spcli.jobs.facts import model_facts, to_review
    from spcli.jobs.recipe import Recipe
    from spcli.jobs.targets import RUN_SUFFIXES, plan_targets

    started, limits = time.monotonic(), job.limits()
    here = replace(network, device=job.own_device(network.device))
    model = here.load(config, trust_input=trust_input)
    reader = sweeps.reader(clouds.reader())
    sources = sweeps.sources(reader, inputs, target, model.config)
    targets = plan_targets(sources, target, file_format, RUN_SUFFIXES)
    is_single, suffix = not sources.is_batch, targets.suffix
    if model.config.boxes and is_single and not (target or taps or model.network.is_meaningless):
        suffix = ".json"  # So that the boxes are decoded, and can be shown.
    kind = labels.output_kind(model, suffix, taps or (), delivery)
    times_layers = as_json or (verbose and is_single)
    recipe = Recipe(model, reader, kind, limits, times_layers=times_layers, summarizes=is_single)
    report = reports.model_report(model)
    files = job.run(recipe, targets, network.device, network.threads)
    report["weights"] = model_facts(model)["weights"]  # The input may have settled their layout.
    report["device"] = network.device if job.cluster else report["device"]
    if as_json:
        cluster = {"cluster": job.cluster} if job.cluster else {}
        review = [file["output"] or file["path"] for file in to_review(files)]
        output.print_json({**report, **cluster, "files": files, "review": review})
    elif sources.is_batch:
        output.say(reports.model_line(report), "")
        print_summary(files, started)
    else:
        (file,) = files
        reports.print_input(file)
        output.say("", reports.model_line(report))
        print_results(file)
        if verbose:
            output.say()
            reports.print_layers(file["layers"])
        reports.print_unions(file.get("layers", ()))
        if target:
            print_written(kind, file)
        else:
            suffix = "json" if model.config.boxes else "laz" if "classes" in file else "npz"
            output.say("", f"Nothing was written: pass -o FILE.{suffix}.")
    return reports.exit_code(files)
