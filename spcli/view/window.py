"""An Open3D window, which lasts until the user closes it."""

import numpy as np

from spcli.errors import SpcliError, option
from spcli.inputs.surfaces import open3d
from spcli.view.scene import Scene


def show(scene: Scene) -> None:
    library = open3d("A window")
    # It draws in float32, in which survey coordinates would move in steps.
    middle = np.median(scene.xyz, axis=0)
    geometry = library.geometry.PointCloud(library.utility.Vector3dVector(scene.xyz - middle))
    colors = np.clip(np.nan_to_num(scene.coloring.colors), 0, 1).astype(np.float64)
    geometry.colors = library.utility.Vector3dVector(colors)
    if scene.voxel_size and len(set(scene.voxel_size)) == 1:  # Its voxels are cubes.
        geometry = library.geometry.VoxelGrid.create_from_point_cloud(geometry, scene.voxel_size[0])
    window = library.visualization.Visualizer()
    if not window.create_window(f"spcli: {scene.name}", 1280, 800):
        raise SpcliError(
            "Open3D cannot open a window", f"Draw a picture with {option('output', 'FILE.png')}."
        )
    window.add_geometry(geometry)
    for outlines in scene.outlines:
        ends = library.utility.Vector3dVector(outlines.lines.reshape(-1, 3) - middle)
        pairs = library.utility.Vector2iVector(np.arange(len(ends), dtype=np.int32).reshape(-1, 2))
        window.add_geometry(
            library.geometry.LineSet(ends, pairs).paint_uniform_color(outlines.color)
        )
    window.get_render_option().point_size = 2
    window.run()
    window.destroy_window()
