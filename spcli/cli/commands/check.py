from spcli.cli import output
from spcli.cli.options import CloudOptions, ConfigArgument, InputArguments, Json, ModelOptions


def check(
    config: ConfigArgument,
    inputs: InputArguments,
    *,
    network: ModelOptions,
    clouds: CloudOptions,
    as_json: Json = False,
) -> int:
    """Test that a network's results on this device depend on the input alone.

    The results must keep their bits under a second call, other thread counts, shuffled rows and
    points, overlapping samples in the batch, and taps. `spcli diff` tests that they are right.

    \b
    Examples:
      spcli check second sample:street
      spcli check net.yaml random:shape=64x64x16,channels=4 --device cpu:avx2
    """
    from spcli.cli import reports, verdicts
    from spcli.diff.check import check_files

    model, reader = network.load(config), clouds.reader()
    sources, heading = reader.sources(inputs), reports.model_report(model)
    files = check_files(model, sources, reader, output.file_printer())
    if as_json:
        output.print_json({**heading, **verdicts.files_json(files, sources.is_batch)})
        return verdicts.files_exit_code(files)
    output.say(reports.model_line(heading), "")
    if sources.is_batch:
        verdicts.print_files(files)
    else:
        report = files[0]["report"]
        headers = ("check", "verdict", "tensors>", "first difference", "detail")
        rows = (list(trial.values()) for trial in report.details["checks"])
        output.print_table(headers, rows, styles=verdicts.STYLES)
        verdicts.print_conclusion(report)
    return verdicts.files_exit_code(files)
