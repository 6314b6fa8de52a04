"""A picture of a report: each tensor's error, and where the first difference lies."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from spcli.data.tensor import Array
from spcli.diff.report import DiffReport, Finding
from spcli.io.files import atomic_write

_COLORS = {
    "identical": "#999999",
    "rounding": "#0072b2",
    "precision": "#e69f00",
    "mismatch": "#d55e00",
}
_SMALLEST, _LARGEST = 1e-5, 1e8
_MOST_LABELS = 45
_MOST_DOTS = 100_000


def plot_comparison(report: DiffReport, sides: tuple[str, str], path: Path) -> None:
    figure = Figure(figsize=(11, 11), dpi=110, layout="constrained")
    above, below = figure.subplots(2, 1, height_ratios=(2, 3))
    figure.suptitle(f"{sides[0]} against {sides[1]}: {report.verdict}", parse_math=False)
    _draw_errors(above, report.tensors)
    drawable = [finding for finding in report.tensors if finding.places is not None]
    if drawable:
        worst = max(drawable, key=lambda finding: finding.error_over_bound or 0)
        _draw_places(below, next((finding for finding in drawable if finding.differs), worst))
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _draw_errors(axes: Axes, findings: list[Finding]) -> None:
    ratios = np.clip([finding.error_over_bound or 0 for finding in findings], _SMALLEST, _LARGEST)
    colors = [_COLORS[finding.verdict] for finding in findings]
    axes.vlines(range(len(findings)), _SMALLEST, ratios, colors)
    axes.scatter(range(len(findings)), ratios, c=colors, zorder=3)
    axes.axhline(1, color="black", linestyle="--", linewidth=1)
    axes.set(yscale="log", ylabel="worst error / bound", ylim=(_SMALLEST / 2, 10 * max(1, *ratios)))
    shown = range(0, len(findings), 1 + len(findings) // _MOST_LABELS)
    names = [findings[index].name[-30:] for index in shown]
    axes.set_xticks(shown, names, rotation=90, fontsize=8, parse_math=False)
    keys = [Line2D([], [], color=c, marker="o", linestyle="", label=v) for v, c in _COLORS.items()]
    axes.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)


def _draw_places(axes: Axes, finding: Finding) -> None:
    places = finding.places
    assert places is not None

    def from_above(coords: Array) -> Array:
        return np.pad(coords[:: 1 + len(coords) // _MOST_DOTS], ((0, 0), (0, 1))).T[1:3]

    size = float(np.clip(20_000 / (len(places.common) + 1), 1, 60))
    x, y = from_above(places.common)
    axes.scatter(x, y, s=size, c="#d0d0d0", linewidths=0, label="on both sides")
    beyond = places.ratios > (1 if (places.ratios > 1).any() else 0)
    if beyond.any():
        ratios = np.minimum(places.ratios[beyond], _LARGEST)[:: 1 + beyond.sum() // _MOST_DOTS]
        order = np.argsort(ratios)
        x, y = from_above(places.common[beyond])[:, order]
        size = float(np.clip(2_000 / len(ratios), size, 60))
        scale = LogNorm(ratios.min() / 2, ratios.max() * 2)
        dots = axes.scatter(
            x, y, s=size, c=ratios[order], norm=scale, cmap="viridis_r", linewidths=0
        )
        axes.figure.colorbar(dots, ax=axes, label="a site's worst error / bound", shrink=0.8)
    for side, coords, marker, color in (
        ("A", places.only_a, "x", "#d55e00"),
        ("B", places.only_b, "+", "#cc79a7"),
    ):
        if len(coords):
            label = f"only in {side}: {len(coords):,}"
            x, y = from_above(coords)
            axes.scatter(x, y, s=25, c=color, marker=marker, label=label)
    axes.set_title(f"{finding.name} from above", parse_math=False)
    axes.set(xlabel="x, in sites", ylabel="y, in sites")
    axes.set_aspect("equal", adjustable="datalim")
    axes.legend(loc="upper right")
