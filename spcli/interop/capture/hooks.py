"""`spcli.capture`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from spcli.errors import SpcliError, listing, warn
from spcli.interop.capture.recording import Recording
from spcli.io.files import PathLike, check_target


@contextmanager
def capture(model: Any, path: PathLike, *, axes: str = "xyz") -> Iterator[None]:
    """Record one call of a spconv, TorchSparse or MinkowskiEngine model.

        with spcli.capture(model, "dump.npz"):
            model(batch)

    This writes its input and each layer's output to `dump.npz`, a draft of its config to
    `dump.yaml`, and its weights to `dump.safetensors`. `axes` is the order of the model's
    coordinates, such as "zyx"; the files have them as x, y, z.
    """
    from spcli.interop.capture.tracer import Tracer  # It imports torch.

    dump = Path(path)
    if dump.suffix.lower() != ".npz":
        raise SpcliError(f"{dump}: a capture is written to a file that ends in .npz")
    if sorted(axes) != ["x", "y", "z"]:
        raise SpcliError(f"axes='{axes}' is not an order such as xyz or zyx")
    files = dump, dump.with_suffix(".yaml"), dump.with_suffix(".safetensors")
    check_target(*files)
    tracer = Tracer(Recording(axes))

    def enter(name: str, module: Any, args: Any, kwargs: Any) -> None:
        tracer.enter(name, module, (args, kwargs))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(lambda _, __, out: tracer.leave(out)))
        hooks.enter_context(tracer)
        yield
    recording = tracer.recording
    if not recording.layers:
        raise SpcliError(
            f"{dump}: no sparse layer ran, so there is nothing to write",
            "Call the model inside the with block, as model(...).",
        )
    recording.write(*files, list(dict.fromkeys(tracer.outputs)))
    if tracer.calls > 1:
        warn(f"{dump} holds only the first of the model's {tracer.calls} calls")
    if recording.untraced:
        steps = listing(recording.untraced.values(), 5)
        training = " Call model.eval() first." * ("batch_norm" in steps)
        warn(f"{files[1]} has stand-ins for steps that could not be traced: {steps}.{training}")
