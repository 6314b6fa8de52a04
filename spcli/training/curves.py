"""A picture of a training: its loss, and each class's IoU on the validation data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from spcli.io.files import atomic_write
from spcli.training.folder import History

_MOST_NAMED_CLASSES = 20


def draw_curves(history: History, names: Sequence[str], target: Path) -> None:
    panels = 2 if history.validations else 1
    figure = Figure(figsize=(5.5 * panels, 4), dpi=100, layout="constrained")
    loss, *scores = figure.subplots(1, panels, squeeze=False)[0]
    steps = [step for step, value in enumerate(history.losses, 1) if value is not None]
    values, window = [history.losses[step - 1] for step in steps], 1 + len(steps) // 40
    loss.plot(steps, values, color="0.8", linewidth=0.6)
    if steps:
        loss.plot(
            steps[window - 1 :], np.convolve(np.array(values), np.ones(window) / window, "valid")
        )
    loss.set(xlabel="step", title="Training loss", ylim=(0, None))
    for axes in scores:
        at = [each["step"] for each in history.validations]
        for index, name in enumerate(names[:_MOST_NAMED_CLASSES]):
            ious = np.array([each["iou"][index] for each in history.validations], float)
            axes.plot(at, ious, linewidth=1, label=" " + name.replace("$", r"\$"))
        means = [each["mean_iou"] for each in history.validations]
        axes.plot(at, means, "o-", color="black", linewidth=2, label=" mean")
        axes.set(xlabel="step", title="Validation IoU", ylim=(0, 1))
        figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    with atomic_write(target) as file:
        figure.savefig(file, format="png")
