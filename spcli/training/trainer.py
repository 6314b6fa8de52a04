"""One network being trained: a step, a validation, and all that it takes to go on later."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from spcli import nn
from spcli.config.config import Config
from spcli.data.confusion import Confusion
from spcli.data.tensor import Array
from spcli.engine.weights import Weights
from spcli.errors import SpcliError, option
from spcli.outputs.labels import rows_of_points
from spcli.training.crops import Crop
from spcli.training.optimizer import Optimizer
from spcli.training.store import Targets

_WARM_UP = 0.06  # Of the steps.
_TUNING_RATE = 0.15  # Of the rate, for weights that are trained already.
_MOST_CLASS_WEIGHT = 5


class Trainer:
    def __init__(
        self,
        module: nn.Network,
        config: Config,
        start: Weights,
        targets: Targets,
        points: Array,
        device: torch.device,
    ) -> None:
        """`points` counts each class's training points."""
        assert config.classes is not None
        self._module, self._device, self._settings = module.to(device), device, config.training
        self._scores, self._classes = config.classes.source, targets.classes
        last = next(la for la in config.layers if la.name == config.results[self._scores])
        self._gives_probabilities = last.gives_probabilities
        module.load_state_dict({key: torch.tensor(v) for key, v in start.items()}, strict=False)
        # Trained norms keep their statistics, which a few files would spoil.
        self._learns_statistics = not start
        shares = [
            (weight, _TUNING_RATE if key in start else 1)
            for key, weight in module.named_parameters()
        ]
        self._optimizer = Optimizer(shares, self._settings.decay)
        members = np.array([[c in own for c in range(targets.classes)] for own in targets.sets])
        self._members = torch.tensor(members, dtype=torch.float32, device=device)
        rarity = (points.max() / np.maximum(points, 1)) ** self._settings.balance
        class_weights = np.minimum(rarity, _MOST_CLASS_WEIGHT)
        self._set_weights = np.where(members, class_weights, np.inf).min(axis=1)

    def step(self, batch: Crop, progress: float) -> float | None:
        """`progress` runs from 0 to 1. Returns the loss, unless the batch had nothing to teach."""
        if len(batch.voxels.tensor) == 0:
            return None
        scores, rows = self._forward(batch, self._learns_statistics)
        counted, sets = (rows >= 0) & (batch.targets >= 0), len(self._set_weights)
        if not counted.any():
            return None
        counts = np.bincount(
            batch.targets[counted] * np.int64(len(scores)) + rows[counted],
            minlength=sets * len(scores),
        ).reshape(sets, -1)
        # Dense voxels count for more, but not in full.
        weights = counts / np.sqrt(np.maximum(counts.sum(axis=0), 1)) * self._set_weights[:, None]
        target = torch.from_numpy((weights / weights.sum()).astype(np.float32)).to(self._device)
        loss = -(target * self._log_odds(scores)).sum()
        if not math.isfinite(value := loss.item()):
            lower = option("overrides", [f"training.rate={self._settings.rate / 4:g}"])
            raise SpcliError("the loss is no longer finite", f"Train again with {lower}.")
        torch.autograd.backward(loss)
        rate = self._settings.rate * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
        self._optimizer.descend(rate)
        return value

    def _log_odds(self, scores: Tensor) -> Tensor:
        """[sets of classes, voxels]: the log of each set's probability."""
        by_class = scores.T.contiguous()
        if self._gives_probabilities:
            by_class = by_class.clamp(min=1e-30).log()
        single = by_class.log_softmax(dim=0)
        if len(self._members) == self._classes:
            return single
        several = self._members[self._classes :] @ single.exp()
        return torch.cat([single, several.clamp(min=1e-30).log()])

    @torch.no_grad()
    def validate(self, crops: Iterable[Crop]) -> Confusion:
        confusion = Confusion(self._classes)
        for crop in crops:
            scores, rows = self._forward(crop, training=False)
            predicted = np.append(scores.argmax(dim=1).cpu().numpy(), -1)[rows]
            confusion.add(np.where(crop.targets < self._classes, crop.targets, -1), predicted)
        return confusion

    def _forward(self, crop: Crop, training: bool) -> tuple[Tensor, Array]:
        """The scores, and each point's row among them."""
        given = nn.SparseTensor.batch([crop.voxels.tensor], self._device)
        scores = self._module.train(training)(given, [self._scores])[self._scores]
        if scores.sites is given.sites:
            return scores.features, crop.voxels.point_voxel
        return scores.features, rows_of_points(scores.numpy(), crop.voxels)

    def weights(self) -> Weights:
        state = self._module.state_dict().items()
        return {key: v.cpu().numpy().copy() for key, v in state if v.is_floating_point()}

    def state(self) -> dict[str, Array]:
        moments = enumerate(self._optimizer.moments)
        arrays = {f"{i}/{key}": v.cpu().numpy() for i, own in moments for key, v in own.items()}
        return {f"weights/{k}": v for k, v in self.weights().items()} | {
            f"moments/{key}": values for key, values in arrays.items()
        }

    def restore(self, arrays: Mapping[str, Array]) -> None:
        weights, moments = {}, self._optimizer.moments
        for name, values in arrays.items():
            match name.split("/"):
                case ["weights", key]:
                    weights[key] = torch.tensor(values)
                case ["moments", index, key]:
                    moments[int(index)][key] = torch.tensor(values, device=self._device)
        self._module.load_state_dict(weights, strict=False)
