"""Moving a file's points into the store on the disk, a part at a time."""

from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.inputs.footprint import Footprint
from spcli.inputs.voxelize import PointCounts, warn_of_unexpected_features
from spcli.jobs import memory
from spcli.jobs.loop import FileTask
from spcli.jobs.recipe import Recipe
from spcli.jobs.tiling.reading import CloudStatistics, points_at_once, read_parts
from spcli.jobs.tiling.store import Part, store_part


@dataclass(frozen=True)
class StoredFile:
    parts: list[Part]
    counts: PointCounts  # Before any cap.
    empty_cloud: PointCloud  # It has the file's fields, units and adjustments, and no points.
    bytes_whole: int  # What writing it in one piece would take.
    footprint: Footprint


def store_file(
    recipe: Recipe, task: FileTask, statistics: CloudStatistics, scratch: Path
) -> StoredFile:
    grid, device = recipe.model.config.grid_for(task.source.name), recipe.model.device
    parts: list[Part] = []
    counts, first, size = np.zeros(len(fields(PointCounts)), np.int64), 0, 0
    step, footprint = points_at_once(recipe), Footprint()
    device.limit_memory(recipe.memory // 8)
    for read in read_parts(recipe, task.source):
        if read.details.color_scale_inferred and statistics.color_scale:
            read.color_scale = statistics.color_scale
        size += memory.cloud_bytes(read, is_written=recipe.output.needs_points)
        cloud = recipe.reader.adjust(read, statistics.centre)
        if recipe.model.config.expects:
            footprint.add(cloud)
        for begin in range(0, max(len(cloud), 1), step):
            piece = cloud.take(slice(begin, begin + step))
            part, voxels = store_part(piece, task.index, first, grid, device, scratch)
            if part is not None:
                if not parts:
                    warn_of_unexpected_features(piece, grid, voxels)
                parts.append(part)
            counts += astuple(voxels.counts)
            first += len(piece)
    empty_cloud = cloud.take(np.zeros(0, np.intp))
    empty_cloud.details.las = None
    return StoredFile(parts, PointCounts(*counts.tolist()), empty_cloud, size, footprint)
