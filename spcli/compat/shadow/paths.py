"""The path of a layer in its model, as `named_modules` gives it."""

import gc
from collections import Counter
from weakref import WeakKeyDictionary

from torch.nn import Module


class LayerPaths:
    def __init__(self) -> None:
        self._paths: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._uses: Counter[str] = Counter()

    def name(self, layer: Module) -> str:
        """Where two models have the same path, the later one's is followed by a number."""
        if layer not in self._names:
            if layer not in self._paths:
                model = _largest_model_around(layer)
                self._paths.update({module: path for path, module in model.named_modules()})
            path = self._paths[layer] or type(layer).__name__
            # DataParallel makes new copies of the layers for each call.
            self._uses[path] += 0 if vars(layer).get("_is_replica") else 1
            self._names[layer] = path if self._uses[path] <= 1 else f"{path} ({self._uses[path]})"
        return self._names[layer]


def _largest_model_around(layer: Module) -> Module:
    """A module does not know its parent, and a script may call any part or method of its model."""
    modules = (found for found in gc.get_objects() if issubclass(type(found), Module))
    whole = (module for module in modules if "_modules" in vars(module))
    around = (module for module in whole if any(part is layer for part in module.modules()))
    return max(around, key=lambda module: len(list(module.modules())), default=layer)
