"""One network being trained: its steps, its optimizer, and the state from which it resumes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spcli import nn
from spcli.backends.protocol import Device
from spcli.data.tensor import Array
from spcli.engine.weights import Weights
from spcli.errors import DeviceError, SpcliError, option
from spcli.evaluate.confusion import Tally, judge, tally_of
from spcli.model import Network
from spcli.nn.tensor import sites_of
from spcli.outputs.labels import rows_of_points
from spcli.training.crops import Crop
from spcli.training.start import Start

_WARM_UP = 0.06  # Of the steps.
_TUNING_RATE = 0.15  # Of the rate, for weights that are trained already.
_MOST_CLASS_WEIGHT = 5
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99
_USUAL_ADAM_STEP = 0.2  # Kernels' steps are scaled to this, so that one rate serves both.
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315

Moments = dict[str, Tensor]


class Trainer:
    """A torch module with its optimizer and its loss, a weighted cross-entropy.

    Args:
        network: The config, and the seed of the weights that `start` lacks.
        start: Trained weights to start from.
        sets: The sets of classes that the crops' targets index.
        points: Each class's count of training points.
        device: Where to train.
    """

    def __init__(
        self,
        network: Network,
        start: Start,
        sets: Sequence[tuple[int, ...]],
        points: Array,
        device: Device,
    ) -> None:
        config, self._device = network.config, _torch_device(device)
        assert config.classes is not None
        module = nn.Network(replace(config, weights=None, own_weights=None), seed=network.seed)
        self._module, self._settings, self._sets = module.to(self._device), config.training, sets
        self._scores, self.classes = config.classes.source, len(config.classes.names)
        self.starts_trained = bool(start.known_classes)
        last = next(la for la in config.layers if la.name == config.results[self._scores])
        self._gives_probabilities = last.gives_probabilities
        module.load_state_dict({k: torch.tensor(v) for k, v in start.weights.items()}, strict=False)
        # Trained norms keep their statistics, which a few files would spoil.
        self._learns_statistics = not start.weights
        self.best: Weights = {}  # The weights that scored best, if there has been a validation.
        trained = start.weights.keys() - start.grown
        shares = [
            (weight, _TUNING_RATE if key in trained else 1)
            for key, weight in module.named_parameters()
        ]
        self._optimizer = Optimizer(shares, self._settings.decay)
        members = np.array([[c in classes for c in range(self.classes)] for classes in sets])
        self._members = torch.tensor(members, dtype=torch.float32, device=self._device)
        rarity = (points.max() / np.maximum(points, 1)) ** self._settings.balance
        class_weights = np.minimum(rarity, _MOST_CLASS_WEIGHT)
        self._set_weights = np.where(members, class_weights, np.inf).min(axis=1)

    def step(self, batch: Crop, progress: float) -> float | None:
        """Return the loss, or None if no point has a target. `progress` runs from 0 to 1."""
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
        # Weight each voxel by the square root of its point count.
        weights = counts / np.sqrt(np.maximum(counts.sum(axis=0), 1)) * self._set_weights[:, None]
        target = torch.from_numpy((weights / weights.sum()).astype(np.float32)).to(self._device)
        loss = -(target * self._log_probabilities(scores)).sum()
        if not math.isfinite(value := loss.item()):
            raise self._diverged("the loss is")
        torch.autograd.backward(loss)
        rate = self._settings.rate * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
        self._optimizer.descend(rate)
        return value

    def _diverged(self, what: str) -> SpcliError:
        lower = option("overrides", [f"training.rate={self._settings.rate / 4:g}"])
        hint = f"Train again with {lower} {option('force', True)}."
        return SpcliError(f"{what} no longer finite", hint)

    def _log_probabilities(self, scores: Tensor) -> Tensor:
        """[sets of classes, voxels]: the log of each set's probability."""
        by_class = scores.T.contiguous()
        if self._gives_probabilities:
            by_class = by_class.clamp(min=1e-30).log()
        single = by_class.log_softmax(dim=0)
        if len(self._members) == self.classes:
            return single
        several = self._members[self.classes :] @ single.exp()
        return torch.cat([single, several.clamp(min=1e-30).log()])

    @torch.no_grad()
    def validate(self, crops: Iterable[Crop]) -> Tally:
        """The points of each true and predicted class, judged as `evaluate` judges them."""
        tally = Tally()
        for crop in crops:
            scores, rows = self._forward(crop, training=False)
            top, best = (each.cpu().numpy() for each in scores.max(dim=1))
            predicted = np.append(np.where(np.isfinite(top), best, -1), -1)[rows]
            for (target, answer), points in tally_of(crop.targets, predicted).items():
                if target >= 0:
                    tally[judge(self._sets[target], (answer,) if answer >= 0 else ())] += points
        return tally

    def _forward(self, crop: Crop, training: bool) -> tuple[Tensor, Array]:
        """The scores, and each point's row among them."""
        voxels = nn.SparseTensor.batch([crop.voxels.tensor], self._device)
        scores = self._module.train(training)(voxels, [self._scores])[self._scores]
        if sites_of(scores) is sites_of(voxels):
            return scores.features, crop.voxels.point_voxel
        return scores.features, rows_of_points(scores.numpy(), crop.voxels)

    def weights(self) -> Weights:
        """A copy of the weights. Those that have diverged are refused."""
        state = self._module.state_dict().items()
        weights = {key: v.cpu().numpy().copy() for key, v in state if v.is_floating_point()}
        if not all(np.isfinite(values).all() for values in weights.values()):
            raise self._diverged("the weights are")
        return weights

    def state(self) -> dict[str, Array]:
        """The weights, the best weights and the optimizer's moments, for `restore`."""
        groups = {"weights": self.weights(), "best": self.best}
        for index, moments in enumerate(self._optimizer.moments):
            groups[f"moments/{index}"] = {key: v.cpu().numpy() for key, v in moments.items()}
        return {f"{name}/{key}": v for name, group in groups.items() for key, v in group.items()}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        """Load what `state` gave."""
        weights, moments = {}, self._optimizer.moments
        for name, values in arrays.items():
            match name.split("/"):
                case ["weights", key]:
                    weights[key] = torch.tensor(values)
                case ["best", key]:
                    self.best[key] = values
                case ["moments", index, key]:
                    moments[int(index)][key] = torch.tensor(values, device=self._device)
        self._module.load_state_dict(weights, strict=False)


def _torch_device(device: Device) -> torch.device:
    torch.set_num_threads(device.threads)
    if not device.name.startswith("cuda"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DeviceError(f"{device.name} cannot train, since this build of torch finds no GPU")
    return torch.device(device.name)


class Optimizer:
    """Muon for the convolutions' kernels, and AdamW for all other parameters.

    `weights` are the parameters, each with its share of the rate. `decay` is weight decay.
    """

    def __init__(self, weights: Sequence[tuple[Tensor, float]], decay: float) -> None:
        self._weights, self._decay = weights, decay
        self.moments: list[Moments] = [{} for _ in weights]

    @torch.no_grad()
    def descend(self, rate: float) -> None:
        """Take one step at this learning rate, and clear the gradients."""
        for (weight, share), moments in zip(self._weights, self.moments, strict=True):
            if weight.grad is not None:
                step = (_muon if weight.ndim > 2 else _adam)(weight.grad, moments)
                weight.mul_(1 - rate * share * self._decay).sub_(step, alpha=rate * share)
                weight.grad = None


def _running_mean(moments: Moments, key: str, value: Tensor, momentum: float) -> Tensor:
    return moments.setdefault(key, torch.zeros_like(value)).lerp_(value, 1 - momentum)


def _adam(gradient: Tensor, moments: Moments) -> Tensor:
    steps = moments.setdefault("step", torch.zeros(())).add_(1).item()
    mean = _running_mean(moments, "exp_avg", gradient, _MOMENTUM) / (1 - _MOMENTUM**steps)
    squares = _running_mean(moments, "exp_avg_sq", gradient.square(), _SQUARES_MOMENTUM)
    return mean / ((squares / (1 - _SQUARES_MOMENTUM**steps)).sqrt() + 1e-8)


def _muon(gradient: Tensor, moments: Moments) -> Tensor:
    mean = _running_mean(moments, "exp_avg", gradient, _MOMENTUM)
    nesterov = gradient.lerp(mean, _MOMENTUM).flatten(1)
    size = _USUAL_ADAM_STEP * math.sqrt(max(nesterov.shape))
    return (_orthogonalized(nesterov) * size).reshape(gradient.shape)


def _orthogonalized(matrix: Tensor) -> Tensor:
    """The same singular vectors, with the singular values brought near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
