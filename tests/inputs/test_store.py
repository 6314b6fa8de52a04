"""The store of points, against selecting the rows directly."""

import numpy as np
import pytest

from spcli.inputs.store import median, save_arrays, store_rows


@pytest.mark.parametrize("box", [((-32, 16), (0, 48)), ((-31, 1), (15, 33)), ((900, 901), (0, 1))])
def test_a_box_gives_the_rows_of_its_cells_in_order(tmp_path, box):
    rng = np.random.default_rng(0)
    coords = np.unique(rng.integers(0, 120, (900, 3)) * [0, 1, 1], axis=0).astype(np.int32)
    voxel_of_row = rng.integers(-1, len(coords), 4000)
    block = store_rows(tmp_path, coords, voxel_of_row, {"row": np.arange(4000)}, (-57, -3))
    cell = ((coords[:, 1:] + [-57, -3]) // 16)[voxel_of_row].tolist()
    wanted = {(x // 16, y // 16) for x in range(*box[0]) for y in range(*box[1])}
    rows = [row for row in range(4000) if voxel_of_row[row] >= 0 and tuple(cell[row]) in wanted]
    cells = block.cells_in(box)
    assert block.read(cells)["row"].tolist() == sorted(rows, key=cell.__getitem__)
    assert block.count(cells) == len(rows)
    assert block.voxels.open().sum() == len(coords)


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_the_median_of_parts(tmp_path, count):
    values = np.random.default_rng(count).normal(0, 1e3, count).round(count % 3 - 2)
    parts = save_arrays(tmp_path, *map(np.sort, np.array_split(values, 4)))
    assert median(parts) == np.median(values)
