"""One network being trained: its steps, its optimizer, and the state from which it resumes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spcli import nn
from spcli.backends.protocol import Device
from spcli.config.config import Config
from spcli.data.tensor import Array
from spcli.engine.weights import Weights
from spcli.errors import DeviceError, SpcliError, option
from spcli.evaluate.confusion import Tally, judge, tally_of
from spcli.model import Network
from spcli.nn.tensor import sites_of
from spcli.outputs.labels import rows_of_points
from spcli.training.crops import Crop
from spcli.training.start import Start
from spcli.training.teacher import ClassSet, Teacher

_WARM_UP = 0.06  # Of the steps.
_TUNING_RATE = 0.15  # Of the rate, for weights that are trained already.
_MOST_CLASS_WEIGHT, _MOST_ANSWER_WEIGHT = 5, 10
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99
_USUAL_ADAM_STEP = 0.2  # Kernels' steps are scaled to this, so that one rate serves both.
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315

Moments = dict[str, Tensor]


class Trainer:
    """A torch module with its optimizer and its loss, a weighted cross-entropy.

    Args:
        network: The config, and the seed of the weights that `start` lacks.
        start: Trained weights to start from.
        teacher: Says where the starting model's answers stand in for the labels.
        sets: The sets of classes that the crops' targets index.
        points: Each class's count of training points.
        device: Where to train.
    """

    def __init__(
        self,
        network: Network,
        start: Start,
        teacher: Teacher | None,
        sets: Sequence[ClassSet],
        points: Array,
        device: Device,
    ) -> None:
        config, self._device = network.config, _torch_device(device)
        assert config.classes is not None
        module = self._module = self._loaded(config, start.weights, network.seed)
        self._settings, self._sets = config.training, sets
        self._scores, self.classes = config.classes.source, len(config.classes.names)
        self.starts_trained = start.is_whole
        last = next(la for la in config.layers if la.name == config.results[self._scores])
        self._gives_probabilities = last.gives_probabilities
        # Trained norms keep their statistics, which a few files would spoil.
        self._learns_statistics = not start.weights
        self.best: Weights = {}  # The weights that scored best, if there has been a validation.
        shares: dict[str, float | Tensor] = dict.fromkeys(start.weights, _TUNING_RATE)
        for key, is_new in start.is_new.items():
            shares[key] = torch.where(torch.tensor(is_new, device=self._device), 1, _TUNING_RATE)
        parameters = [(weight, shares.get(key, 1)) for key, weight in module.named_parameters()]
        self._optimizer = Optimizer(parameters, self._settings.decay)
        rarity = (points.max() / np.maximum(points, 1)) ** self._settings.balance
        self._class_weights = np.minimum(rarity, _MOST_CLASS_WEIGHT)
        self._teacher = teacher
        self._first_module = (
            self._loaded(*start.with_dropped_classes(network), 0) if teacher else None
        )

    def _loaded(self, config: Config, weights: Weights, seed: int) -> nn.Network:
        module = nn.Network(replace(config, weights=None, own_weights=None), seed=seed)
        module.load_state_dict({k: torch.tensor(v) for k, v in weights.items()}, strict=False)
        return module.to(self._device)

    def step(self, batch: Crop, progress: float) -> float | None:
        """Return the loss, or None if no point has a target. `progress` runs from 0 to 1."""
        if len(batch.voxels.tensor) == 0:
            return None
        voxels = nn.SparseTensor.batch([batch.voxels.tensor], self._device)
        sets, targets, taught = self._targets(batch, voxels)
        scores, rows = self._forward(self._module.train(self._learns_statistics), batch, voxels)
        if not (counted := (rows >= 0) & (targets >= 0)).any():
            return None
        counts = np.bincount(
            targets[counted] * np.int64(len(scores)) + rows[counted],
            minlength=len(sets) * len(scores),
        ).reshape(len(sets), -1)
        set_weights = np.array([self._class_weights[list(members)].min() for members in sets])
        # Weight each voxel by the square root of its point count.
        weights = counts / np.sqrt(np.maximum(counts.sum(axis=0), 1)) * set_weights[:, None]
        if taught is not None:  # Where the starting model's answers stand in, rare ones count more.
            answers = taught.argmax(dim=1).cpu().numpy()
            rarity = np.sqrt(len(answers) / np.bincount(answers)[answers])
            weights[len(self._sets) :] *= np.minimum(rarity, _MOST_ANSWER_WEIGHT)
        target = torch.from_numpy((weights / weights.sum()).astype(np.float32)).to(self._device)
        loss = -(target * self._log_probabilities(scores, sets)).sum()
        if taught is not None:
            loss = loss + (target * self._departures(scores, taught, sets)).sum()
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

    def _log_probabilities(self, scores: Tensor, sets: Sequence[ClassSet]) -> Tensor:
        """[sets of classes, voxels]: the log of each set's probability."""
        single = scores.T.contiguous().log_softmax(dim=0)
        if len(sets) == self.classes:
            return single
        members = [[c in classes for c in range(self.classes)] for classes in sets[self.classes :]]
        several = single.new_tensor(members) @ single.exp()
        return torch.cat([single, several.clamp(min=1e-30).log()])

    def _departures(self, scores: Tensor, taught: Tensor, sets: Sequence[ClassSet]) -> Tensor:
        """[sets of classes, voxels]: the KL divergence from the starting model, within each set."""
        assert self._teacher is not None
        divergences = []
        for members in ([c for c in classes if c in self._teacher.known] for classes in sets):
            ours, theirs = (each.T[members].log_softmax(dim=0) for each in (scores, taught))
            divergences.append((theirs.exp() * (theirs - ours)).sum(dim=0))
        return torch.stack(divergences)

    @torch.no_grad()
    def validate(self, crops: Iterable[Crop]) -> Tally:
        """The points of each true and predicted class, judged as `evaluate` judges them.

        When tuning, a class that a label leaves open counts as that label's own.
        """
        tally, module = Tally(), self._module.eval()
        for crop in crops:
            voxels = nn.SparseTensor.batch([crop.voxels.tensor], self._device)
            targets, predicted = crop.targets, _best_classes(*self._forward(module, crop, voxels))
            if self._teacher:
                sets, widened, _ = self._targets(crop, voxels)
                targets, predicted = self._teacher.as_labelled(targets, predicted, sets, widened)
            for (target, answer), points in tally_of(targets, predicted).items():
                if target >= 0:
                    tally[judge(self._sets[target], (answer,) if answer >= 0 else ())] += points
        return tally

    @torch.no_grad()
    def _targets(
        self, crop: Crop, voxels: nn.SparseTensor
    ) -> tuple[Sequence[ClassSet], Array, Tensor | None]:
        """The sets of classes, each point's index among them, and the starting model's scores."""
        if self._teacher is None or self._first_module is None:
            return self._sets, crop.targets, None
        scores, rows = self._forward(self._first_module.eval(), crop, voxels)
        return *self._teacher.targets(crop, _best_classes(scores, rows)), scores

    def _forward(
        self, module: nn.Network, crop: Crop, voxels: nn.SparseTensor
    ) -> tuple[Tensor, Array]:
        """The scores as logits, and each point's row among them."""
        scores, rows = module(voxels, [self._scores])[self._scores], crop.voxels.point_voxel
        if sites_of(scores) is not sites_of(voxels):
            rows = rows_of_points(scores.numpy(), crop.voxels)
        values = scores.features
        return values.clamp(min=1e-30).log() if self._gives_probabilities else values, rows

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


def _best_classes(scores: Tensor, rows: Array) -> Array:
    """The class with the highest score in each of these rows, or -1."""
    top, best = (each.cpu().numpy() for each in scores.max(dim=1))
    return np.asarray(np.append(np.where(np.isfinite(top), best, -1), -1)[rows])


def _torch_device(device: Device) -> torch.device:
    torch.set_num_threads(device.threads)
    if not device.name.startswith("cuda"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DeviceError(f"{device.name} cannot train, since this build of torch finds no GPU")
    return torch.device(device.name)


class Optimizer:
    """Muon for the convolutions' kernels, and AdamW for all other parameters.

    `weights` are the parameters, each with its share of the rate, or one for each of its entries.
    `decay` is weight decay.
    """

    def __init__(self, weights: Sequence[tuple[Tensor, float | Tensor]], decay: float) -> None:
        self._weights, self._decay = weights, decay
        self.moments: list[Moments] = [{} for _ in weights]

    @torch.no_grad()
    def descend(self, rate: float) -> None:
        """Take one step at this learning rate, and clear the gradients."""
        for (weight, share), moments in zip(self._weights, self.moments, strict=True):
            if weight.grad is not None:
                step = (_muon if weight.ndim > 2 else _adam)(weight.grad, moments)
                weight.mul_(1 - rate * share * self._decay).sub_(step * share, alpha=rate)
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
