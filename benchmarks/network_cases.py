"""Whole networks, from voxels. Every call builds all its kernel maps.

Imports wait until a call is prepared. That happens in a process of its own, where `spconv` may be
spcli's version, and `spcli` an earlier build.
"""

import ctypes
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scan_files import SCANS
from scans import COMPARED
from sides import Call, Case, Library, Peer, Setup, UnderLoad, if_installed
from sides import spcli as command

import spcli

Prepared = Callable[[], Any]

SCAN_OF = {
    "street": "minkunet",
    "second_detector": "second",
    "centerpoint_detector": "centerpoint",
    "voxelnext_detector": "centerpoint",
}
_WIDE_FLAGS = {"avx512": ["-mavx512f", "-mfma"], "avx2": ["-mavx2", "-mfma"], "neon": []}
_STANDS_IN = Library(stands_in=True)
# Values that round to the other side of a ReLU change a gradient a little.
_GRADIENT_TOLERANCE = 0.05


def scan_for(setup: Setup, preset: str) -> tuple[Path, dict[str, Any]]:
    name, layout = SCANS[SCAN_OF.get(preset, preset)]
    return setup.scans / name, layout


def scan_arguments(setup: Setup, preset: str) -> list[object]:
    path, layout = scan_for(setup, preset)
    return [path, *(f"--{key}={value}" for key, value in layout.items())]


def loaded(setup: Setup, preset: str, **options: Any) -> tuple[spcli.Model, spcli.PointCloud]:
    path, layout = scan_for(setup, preset)
    seed = None if preset == "street" or "weights" in options else 0
    model = spcli.Model.load(preset, **{"threads": setup.threads, "seed": seed, **options})
    return model, spcli.read_cloud(path, **layout)


def run(setup: Setup, preset: str, **options: Any) -> Prepared:
    model, cloud = loaded(setup, preset, **options)
    tensor = model.voxelize(cloud).tensor
    return lambda: model.run(tensor)[COMPARED.get(preset, "scores")].features


def on_spconv(setup: Setup, preset: str, trains: bool = False) -> Prepared:
    import spconv.pytorch
    from spconv_network import SpconvNetwork

    spconv.pytorch.ops.get_current_stream = lambda: 0  # Its CPU build asks for one even so.
    model, cloud = loaded(setup, preset)
    compiled, tensor = vars(model)["_compiled"], model.voxelize(cloud).tensor
    peer = SpconvNetwork(spconv.pytorch, compiled, tensor, COMPARED[preset])
    if not trains:
        return lambda: peer()[1]
    peer.train()
    return partial(gradient, lambda: peer.forward().features, peer.parameters["stem.1.weight"])


def at_the_peak(setup: Setup, preset: str, instructions: str) -> Prepared:
    """As many fused multiply-adds as the network needs, in registers, on every thread."""
    model, cloud = loaded(setup, preset)
    steps = vars(model)["_compiled"].run(model.voxelize(cloud).tensor, measured=True).steps
    source, built = Path(__file__).with_name("fma_peak.cpp"), setup.scratch / f"{instructions}.so"
    flags = "-O2", "-ffp-contract=fast", "-shared", "-fPIC", *_WIDE_FLAGS[instructions]
    if not built.exists():
        subprocess.run(["c++", *flags, source, "-o", built], check=True)
    spin, pool = ctypes.CDLL(str(built)).spin, ThreadPoolExecutor(setup.threads)
    spin.argtypes, spin.restype = [ctypes.c_long], ctypes.c_double
    rounds = round(sum(step.flops for step in steps) / spin(1) / setup.threads)

    def call() -> None:
        list(pool.map(spin, [rounds] * setup.threads))

    return call


def wide_instructions() -> list[str]:
    from spcli.backends.cpu import instruction_sets

    return [name for name in instruction_sets() if name in _WIDE_FLAGS]


def networks(setup: Setup) -> Iterator[Case]:
    for instructions in wide_instructions():
        for preset in COMPARED:
            on_device = partial(run, setup, preset, device=f"cpu:{instructions}")
            ours = Call(on_device)
            peers = [
                *if_installed("spconv", Peer("spconv", Call(partial(on_spconv, setup, preset)), 3)),
                Peer("One thread", Call(partial(on_device, threads=1)), 0.85 * setup.threads),
                Peer("The FMA peak", Call(partial(at_the_peak, setup, preset, instructions))),
                *setup.on_baseline(ours),
            ]
            yield Case(f"`{preset}`, {instructions}", {"": ours}, peers)


def precisions(setup: Setup) -> Iterator[Case]:
    """int8 is calibrated on the scan that it is timed on."""
    from spcli.backends.cpu import CpuBackend

    for preset in (*COMPARED, "street"):
        weights, seed = setup.scratch / f"{preset}.safetensors", ["--seed=0"] * (preset in COMPARED)
        command("quantize", preset, *scan_arguments(setup, preset), *seed, "-o", weights).cost()
        for instructions in wide_instructions():
            device = CpuBackend(instructions, 1)
            side = partial(run, setup, preset, weights=weights, device=device.name)
            narrow = {"int8": (device.int8_unit, 3 if device.int8_unit == "vnni" else 1.5)}
            narrow |= {"bf16": (device.bf16_unit, 1.3)} if device.bf16_unit else {}
            for precision, (unit, least) in narrow.items():
                ours = Call(partial(side, precision=precision))
                peers = [Peer("fp32", Call(side), least)]
                peers += setup.on_baseline(ours) if preset in COMPARED else []
                yield Case(f"`{preset}`, {precision}, {unit}", {"": ours}, peers, tolerance=None)


def cores(setup: Setup) -> Iterator[Case]:
    from many_cores import Predicted

    for preset in COMPARED:
        predicted = partial(Predicted, preset, scan_for(setup, preset))
        for count in (2, 8, 16, 64):
            alone = Peer("One core", predicted(1), 12 if count == 16 else 0)
            yield Case(f"`{preset}`, predicted for {count} cores", {"": predicted(count)}, [alone])


def gradient(scores: Callable[[], Any], checked: Any) -> Any:
    """Forwards and backwards, with made-up labels. Returns the gradient of one parameter."""
    import torch

    checked.grad, values = None, scores()
    labels = torch.arange(len(values)) % values.shape[1]
    torch.autograd.backward(torch.nn.functional.cross_entropy(values, labels))
    return checked.grad.reshape(-1, 1)


def train_in_nn(setup: Setup, preset: str) -> Prepared:
    from spcli import nn

    network, (path, layout) = nn.Network(preset), scan_for(setup, preset)
    tensor = network.voxelize(spcli.read_cloud(path, **layout)).tensor

    def scores() -> Any:
        return network(nn.SparseTensor.batch([tensor]))[COMPARED[preset]].features

    return partial(gradient, scores, network.get_parameter("stem.1.weight"))


def spconv_script(setup: Setup, preset: str, trains: bool, **options: Any) -> Prepared:
    """Rows are as spconv's voxelizer gives them: z, y, x, in the order of their first points."""
    from spconv_models import Script

    model, cloud = loaded(setup, preset)
    voxels = model.voxelize(cloud)
    tensor, seen = voxels.tensor, voxels.point_voxel[voxels.point_voxel >= 0]
    order = np.argsort(np.unique(seen, return_index=True)[1])
    shape = tensor.shape or (tensor.coords[:, 1:].max(axis=0) // 32 + 1) * 32
    indices = np.ascontiguousarray(tensor.coords[order][:, [0, 3, 2, 1]])
    script = Script(preset, tensor.features[order], indices, list(shape[::-1]), **options)
    return (lambda: script.train().reshape(-1, 1)) if trains else (lambda: script.infer()[1])


def minkowski_script(setup: Setup, trains: bool) -> Prepared:
    from minkowski_models import Script

    cloud = spcli.read_cloud(setup.scans / "pcl_office1_rgb.pcd")
    tensor = spcli.Model.load("minkunet34c").voxelize(cloud).tensor
    order = np.random.default_rng(0).permutation(len(tensor))
    script = Script(tensor.features[order], tensor.coords[order])
    return (lambda: script.train().reshape(-1, 1)) if trains else (lambda: script.infer()[1])


def scripts(setup: Setup) -> Iterator[Case]:
    def case(title: str, library: str, script: Callable[..., Prepared], least: float) -> Case:
        trains = "training" in title
        ours = Call(partial(script, trains=trains), _STANDS_IN)
        peers = if_installed(library, Peer("Its own library", Call(ours.prepare), least))
        peers += setup.on_baseline(ours) if library == "spconv" else []
        return Case(title, {"": ours}, peers, _GRADIENT_TOLERANCE if trains else 1e-4)

    for preset in COMPARED:
        script = partial(spconv_script, setup, preset)
        yield case(f"`{preset}` on spconv's API", "spconv", script, 5)
    yield case("A training step of that `minkunet`", "spconv", script, 3.3)
    script = partial(minkowski_script, setup)
    yield case("MinkUNet34C on MinkowskiEngine's API", "MinkowskiEngine", script, 5)
    yield case("A training step of that MinkUNet34C", "MinkowskiEngine", script, 3)
    ours, theirs = (
        Call(partial(train_in_nn, setup, preset)),
        partial(on_spconv, setup, preset, True),
    )
    peers = if_installed("spconv", Peer("Its own library", Call(theirs), 3.3))
    title = "The gradients of `minkunet` in `spcli.nn`, against spconv"
    yield Case(title, {"": ours}, peers + setup.on_baseline(ours), _GRADIENT_TOLERANCE)


def load(setup: Setup) -> Iterator[Case]:
    """With half of the cores to itself, a run should take twice as long."""
    script = partial(spconv_script, setup, "minkunet")
    for title, prepare, library in (
        ("`minkunet`", partial(run, setup, "minkunet"), Library()),
        ("Its gradients in `spcli.nn`", partial(train_in_nn, setup, "minkunet"), Library()),
        ("`minkunet` on spconv's API", partial(script, trains=False), _STANDS_IN),
        ("A training step of that `minkunet`", partial(script, trains=True), _STANDS_IN),
    ):
        busy = UnderLoad(Call(prepare, library), setup.threads)
        yield Case(title, {"": busy}, [Peer("Idle", Call(prepare, library), 0.4)])


def detect(setup: Setup, preset: str, on_peer: bool) -> Prepared:
    """spcli goes on to boxes, and the peer stops at the head's maps. Those are compared."""
    overrides = []
    if setup.scale < 1:
        grid = vars(spcli.Model.load(preset))["_compiled"].config.grid_for(preset)
        cells, (*_, low, _, _, high) = round(19.2 / grid.size[0]), grid.settings.range
        bounds = [-9.6, -9.6, low, 9.6, 9.6, high]
        overrides = [f"voxelize.range={bounds}", f"voxelize.shape={cells},{cells},41"]
    model, cloud = loaded(setup, preset, overrides=overrides)
    compiled, tensor = vars(model)["_compiled"], model.voxelize(cloud).tensor
    name = compiled.config.outputs[0]
    if on_peer:
        import spconv.pytorch
        from detector_network import DetectorNetwork, as_rows

        peer = DetectorNetwork(spconv.pytorch, compiled, tensor)
        return lambda: as_rows(peer()[name])[1]
    from spcli.detection.detector import detect

    first_map = model.run(tensor)[name].features
    return lambda: (detect(compiled, tensor), first_map)[1]


def detectors(setup: Setup) -> Iterator[Case]:
    for preset in (name for name in SCAN_OF if name.endswith("detector")):
        ours, theirs = (Call(partial(detect, setup, preset, on_peer)) for on_peer in (False, True))
        peers = if_installed("spconv", Peer("spconv and torch", theirs, 2))
        yield Case(f"`{preset}`", {"": ours}, peers)


def voxelize(setup: Setup, preset: str, on_peer: bool) -> Prepared:
    model, read = loaded(setup, preset)
    table = np.stack(list(read.fields.values()), axis=1).astype(np.float32)
    if not on_peer:
        cloud = spcli.PointCloud(dict(zip(read.fields, table.T, strict=True)))
        return lambda: model.voxelize(cloud).tensor.features
    import torch
    from spconv.pytorch.utils import PointToVoxel

    grid = vars(model)["_compiled"].config.grid_for(preset).settings
    generate = PointToVoxel(grid.size, grid.range, table.shape[1], grid.max_voxels, grid.max_points)

    def means() -> Any:
        voxels, _, counts = generate(torch.from_numpy(table))
        return voxels.sum(1) / counts[:, None]

    return means


def thin(setup: Setup, on_peer: bool) -> Prepared:
    """Open3D's grid starts half a voxel before the cloud's corner."""
    xyz = spcli.read_cloud(scan_for(setup, "second")[0]).xyz.astype(float)
    xyz += np.random.default_rng(0).uniform(0, 1e-4, xyz.shape)  # Off the edges of the voxels.
    xyz -= xyz.min(axis=0) - 0.025
    if on_peer:
        import open3d

        theirs = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(xyz))
        return lambda: np.asarray(theirs.voxel_down_sample(0.05).points)
    (config := setup.scratch / "thin.yaml").write_text("voxelize: {size: 0.05}")
    model = spcli.Model.load(config, threads=setup.threads)
    cloud = spcli.PointCloud(dict(zip("xyz", xyz.T, strict=True)))
    return lambda: model.voxelize(cloud).tensor.features


def voxelizing(setup: Setup) -> Iterator[Case]:
    for title, prepare, peer in (
        ("For `second`", partial(voxelize, setup, "second"), "spconv"),
        ("For `centerpoint`", partial(voxelize, setup, "centerpoint"), "spconv"),
        ("At 5 cm, unbounded", partial(thin, setup), "Open3D"),
    ):
        ours, theirs = (Call(partial(prepare, on_peer)) for on_peer in (False, True))
        peers = if_installed(peer.lower(), Peer(peer, theirs, 2))
        yield Case(title, {"": ours}, peers + setup.on_baseline(ours))
