"""One bag for a whole job: each frame's labelled points, or its points and its boxes."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spcli.data.boxes import Boxes
from spcli.data.cloud import PointCloud
from spcli.inputs.sources import Source
from spcli.inputs.sweeps import own_sweep
from spcli.outputs.boxes import BoxFile, detections_of
from spcli.outputs.kind import RunResult, SequenceOutput
from spcli.outputs.labels import LabelledCloud

Frame = tuple[PointCloud, Boxes | None]


@dataclass(frozen=True)
class LabelledBag(SequenceOutput):
    """A bag to replay. `inner` is what each frame would be as a file of its own."""

    inner: LabelledCloud | BoxFile

    needs_points = True

    @property
    def needs_boxes(self) -> bool:
        return isinstance(self.inner, BoxFile)

    @property
    def holds_classes(self) -> bool:
        return self.inner.holds_classes

    def tensors(self, has_points: bool = True) -> list[str]:
        return self.inner.tensors(has_points)

    def settings(self) -> object:
        return type(self.inner).__name__, self.inner.settings()

    def contents(self, report: Mapping[str, Any]) -> str:
        return self.inner.contents(report)

    def encode(self, target: Path, result: RunResult) -> Frame:
        assert result.original is not None
        if isinstance(self.inner, BoxFile):
            return own_sweep(result.original), detections_of(result).boxes
        return self.inner.output_cloud(target, result), None

    @contextmanager
    def open(self, target: Path, sources: Sequence[Source]) -> Iterator[Callable[[Frame], None]]:
        from spcli.io.ros.replay import writing_bag  # ROS's types take a while to import.

        head = self.inner.config.boxes
        remaining, stamps = deque(sources), []

        def append(frame: Frame) -> None:
            source = remaining.popleft()
            stamps.append(bag.add_frame(*frame))
            if not remaining or remaining[0].path != source.path:
                if source.path is not None and source.frame is not None:
                    bag.copy_transforms(source.path, stamps)
                stamps.clear()

        with writing_bag(target, head.classes if head else ()) as bag:
            yield append
