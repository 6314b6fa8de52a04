from typing import Any

from spcli.cli import output
from spcli.cli.options import CloudOptions, ConfigArgument, InputArguments, Json, ModelOptions
from spcli.errors import located


def check(
    config: ConfigArgument,
    inputs: InputArguments,
    *,
    network: ModelOptions,
    clouds: CloudOptions,
    as_json: Json = False,
) -> int:
    """Test that a network's results on this device depend on the input alone.

    They must keep their bits under a second call, other thread counts, shuffled rows and points,
    overlapping samples in the batch, and taps.

    \b
    Examples:
      spcli check second sample:street
      spcli check net.yaml random:shape=64x64x16,channels=4 --device cpu:avx2
    """
    from spcli.cli import reports, verdicts
    from spcli.diff.invariance import check_model
    from spcli.inputs.reader import read_input
    from spcli.jobs.loop import FileTask, run_files

    model, reader = network.load(config), clouds.reader()
    sources = reader.sources(inputs)
    report = reports.model_report(model)

    def work(task: FileTask) -> Any:
        source = task.source
        given = read_input(source, reader, model.voxelize)
        with located(source.name):
            overall, trials = check_model(model, given.tensor, given.cloud)
        checks = []
        for trial in trials:
            first = trial.comparison and trial.comparison.first_difference
            checks.append(
                {
                    "name": trial.name,
                    "verdict": trial.comparison.verdict if trial.comparison else "skipped",
                    "tensors": len(trial.comparison.findings) if trial.comparison else 0,
                    "first_difference": first and first.name,
                    "detail": trial.change,
                }
            )
        return verdicts.comparison_report(overall) | {"checks": checks}

    report |= verdicts.summary_report(
        run_files(sources, work, output.file_printer()), sources.is_batch
    )
    if as_json:
        output.print_json(report)
        return verdicts.exit_code(report)
    output.say(reports.model_line(report), "")
    if sources.is_batch:
        verdicts.print_files(report)
    else:
        headers = ("check", "verdict", "tensors>", "first difference", "detail")
        rows = [check.values() for check in report["checks"]]
        output.print_table(headers, map(list, rows), styles=verdicts.STYLES)
        verdicts.print_conclusion(report)
    return verdicts.exit_code(report)
