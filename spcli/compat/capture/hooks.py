"""`spcli.capture`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from spcli.compat.capture.arrays import AxisOrder
from spcli.compat.capture.draft import checkpoint_section, write_draft
from spcli.compat.capture.recording import Recording
from spcli.errors import SpcliError, listing, warn
from spcli.io.files import PathLike, guard_writes
from spcli.ops.untraced import untraced_steps


@contextmanager
def capture(model: Any, path: PathLike, *, axes: str = "xyz") -> Iterator[None]:
    """Record one call of a spconv, TorchSparse or MinkowskiEngine model.

        with spcli.capture(model, "dump.npz"):
            model(batch)

    This writes its input and each layer's output to `dump.npz`, a draft of its config to
    `dump.yaml`, and its weights to `dump.safetensors`. `axes` is the order of the model's
    coordinates, such as "zyx"; the files have them as x, y, z.
    """
    from spcli.compat.capture.tracer import Tracer  # It imports torch.

    dump = Path(path)
    if dump.suffix.lower() != ".npz":
        raise SpcliError(f"{dump}: a capture is written to a file that ends in .npz")
    if sorted(axes) != ["x", "y", "z"]:
        raise SpcliError(f"axes='{axes}' is not an order such as xyz or zyx")
    files = dump, dump.with_suffix(".yaml"), dump.with_suffix(".safetensors")
    guard_writes(files)
    recording = Recording(AxisOrder(axes))
    with ExitStack() as hooks:
        tracer = hooks.enter_context(Tracer(recording))
        for name, module in model.named_modules():
            enter = partial(tracer.enter, name)
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(tracer.leave))
        yield
    if not recording.layers:
        raise SpcliError(
            f"{dump}: no sparse layer ran, so there is nothing to write",
            "Call the model inside the with block, as model(...).",
        )
    checkpoint = checkpoint_section(recording, model, tracer.layout)
    write_draft(recording, list(dict.fromkeys(tracer.outputs)), checkpoint, files)
    if tracer.calls > 1:
        warn(f"{dump} holds only the first of the model's {tracer.calls} calls")
    if steps := untraced_steps(layer.node.layer for layer in recording.layers.values()):
        text = listing(steps.values(), 5)
        is_training = model.training and ("batch_norm" in text or "dropout" in text)
        advice = "Call model.eval() first" if is_training else "Replace them before you run it"
        warn(f"{files[1]} has stand-ins for steps that could not be traced: {text}. {advice}.")
