from pathlib import Path
from typing import Annotated

from typer import Argument

from spcli.cli import output
from spcli.cli.options import Json
from spcli.cli.their_options import Allow, Only, Plot, TheirOptions, check_picture
from spcli.errors import SpcliError

Sides = Annotated[
    list[str],
    Argument(
        metavar="A B",
        help="Results, dumps, folders, dense arrays, or pairs of .npy or .tensor files written "
        "as FEATURES:COORDS.",
    ),
]


def compare(
    sides: Sides,
    *,
    taps: Only = None,
    allow: Allow = False,
    plot: Plot = None,
    theirs: TheirOptions,
    as_json: Json = False,
) -> int:
    """Compare two saved results or dumps by coordinate. The --their options describe B.

    \b
    Examples:
      spcli compare laptop.npz server.npz
      spcli compare ours.npz dump.npz --map x_conv2=conv2 --their-axes zyx
      spcli compare ours.npz features.tensor:indices.tensor --tap conv_out --their-precision fp16
      spcli compare monday/ tuesday/
    """
    from spcli.cli import verdicts
    from spcli.cli.progress import showing_progress
    from spcli.diff.files import compare_files

    first, second = _two_sides(sides)
    check_picture(plot)
    with showing_progress("comparing") as progress:
        comparison = compare_files(first, second, theirs.declared(), taps or (), progress)
    if plot is not None:
        from spcli.diff.plot import plot_comparison

        plot_comparison(comparison, (first, second), plot)
    report = {"a": first, "b": second, **verdicts.comparison_report(comparison)}
    if as_json:
        output.print_json(report)
    else:
        output.say(f"A: {first}\nB: {second}\n")
        verdicts.print_tensors(report, "tensor", with_drift=False)
        verdicts.print_conclusion(report)
    return verdicts.exit_code(report, allow)


def _two_sides(arguments: list[str]) -> list[str]:
    """A pair may also be given as two arguments."""
    from spcli.formats.dumps import ARRAY_SUFFIXES, split_pair

    sides, lone = list(arguments), None
    for index in reversed(range(len(sides)) if len(sides) > 2 else ()):
        is_lone = Path(sides[index]).suffix.lower() in ARRAY_SUFFIXES and not split_pair(
            sides[index]
        )
        if is_lone and lone == index + 1:
            sides[index : index + 2] = [":".join(sides[index : index + 2])]
        elif is_lone:
            lone = index
    if len(sides) != 2:
        raise SpcliError(
            f"compare takes two sides, and was given {len(sides)}",
            "Write a pair of arrays as FEATURES:COORDS.",
        )
    return sides
