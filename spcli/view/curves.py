"""A picture of precision against recall, with a panel for each criterion."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from spcli.evaluate.protocols import Precisions
from spcli.view.colors import box_color
from spcli.view.picture import drawable, save

_MOST_CLASSES = 20


def draw_curves(scores: Precisions, path: Path) -> None:
    """Draw a curve for each class of the truth, or for its commonest if there are many."""
    true = [each for each in scores["classes"] if any(c["boxes"] for c in each["curves"])]
    shown = sorted(true, key=lambda each: -each["boxes"])[:_MOST_CLASSES]
    criteria = [curve["name"] for curve in shown[0]["curves"]]
    figure = Figure(figsize=(3 + 4.2 * len(criteria), 5), dpi=110, layout="constrained")
    title = f"Mean AP {scores['mean_ap']:.3f}. AP is {scores['criterion']}"
    figure.suptitle(
        title + (f" ({len(shown)} of {len(true)} classes)" if len(shown) < len(true) else "")
    )
    for index, axes in enumerate(figure.subplots(1, len(criteria), squeeze=False)[0]):
        axes.set(title=criteria[index], xlabel="recall", ylabel="precision")
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
        for position, each in enumerate(shown):
            precision = each["curves"][index]["precision"]
            axes.plot(np.linspace(0, 1, len(precision)), precision, color=box_color(position))
    labels = [drawable(f"{each['name']}: {each['ap']:.3f}") for each in shown]
    for text in figure.legend(list(axes.lines), labels, loc="outside right center").get_texts():
        text.set_parse_math(False)
    save(figure, path)
