from pathlib import Path
from typing import Annotated

from typer import Argument

from spcli.cli import output
from spcli.cli.options import CloudOptions, Json


def convert(
    source: Annotated[str, Argument(metavar="SOURCE", help="A cloud.")],
    target: Annotated[Path, Argument(metavar="TARGET", help="Its extension picks the format.")],
    *,
    clouds: CloudOptions,
    as_json: Json = False,
) -> None:
    """Write a cloud in another format, and say what that format cannot hold.

    It writes .pcd, .ply, .las, .laz, .parquet, .feather, .csv, .xyz, .txt, .npy, .npz and .bin.

    \b
    Examples:
      spcli convert scan.e57 scan.laz
      spcli convert drive.bag frame.pcd --topic /points --frame 12
      spcli convert tile.laz part.ply --crop 770600,6277500,0,770620,6277520,99
    """
    from spcli.io.clouds.round_trip import differences_on_reading
    from spcli.io.clouds.writers import format_to_write, write_cloud
    from spcli.io.files import guard_writes
    from spcli.preprocess.adjust import selected_points

    reader = clouds.reader()
    found = reader.only_source(source)
    format_to_write(target)
    guard_writes([target], [*found.files, *reader.files])
    whole = reader.read(found)
    cloud = selected_points(whole)
    warned = write_cloud(target, cloud)
    # Writers warn of what matters most. Without such a warning, the output has to prove itself.
    differences = [] if warned else differences_on_reading(target, cloud)
    if len(whole) and not len(cloud):
        differences.insert(0, f"all {len(whole):,} points are left out")
    losses = [*warned, *differences]
    if as_json:
        report = {"path": source, "output": str(target), "points": len(cloud), "losses": losses}
        output.print_json(report)
        return
    output.say(
        f"Converted {len(cloud):,} points to {target}{'' if losses else ', losing nothing'}."
    )
    for difference in differences:
        output.say(f"  {difference[0].upper()}{difference[1:]}.")
