"""The passes after the network: one consistent ground, and heights above it."""

from pathlib import Path

import laspy
import numpy as np
import pytest
from support.jobs import outputs, redone, write_las
from support.networks import write_config

pytestmark = pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")

CODES = [2, 6, 1, 7]
HEIGHT = "--height-above-ground"


@pytest.fixture
def run(cli):
    """Runs a model that gives each point the code in its intensity, with a confidence of 0.98."""
    grid = {"size": [0.5, 0.5, 0.125], "origin": "lowest"}
    grid["features"] = [f"5 * (intensity == {code})" for code in CODES]
    classes = {"names": list("abcd"), "asprs": CODES, "consistent_ground": True}
    config = write_config([{"name": "scores", "op": "relu"}], voxelize=grid, classes=classes)
    return lambda *arguments: cli("run", config, *arguments)


def hillside(extent=(90, 70), density=2):
    """x, y, z and the code, of ground on a plane."""
    x, y = np.random.default_rng(0).uniform(0, extent, (density * extent[0] * extent[1], 2)).T
    x, y = x.round(2), y.round(2)
    return np.column_stack([x, y, 0.2 * x - 0.1 * y, np.full(len(x), 2)])


def within(rows, x, y, half):
    return (abs(rows[:, 0] - x) < half) & (abs(rows[:, 1] - y) < half)


def result(run, rows, *options, **fields):
    run(write_las("in.las", rows, **fields), "-o", "out.las", *options)
    return laspy.read("out.las")


def test_floating_and_sunken_ground_is_dropped(run):
    rows = hillside()
    roof, half_of_roof = within(rows, 30, 30, 12), within(rows, 24, 30, 9)
    rows[roof, 2:] = 15, 6
    rows[roof & half_of_roof, 3] = 2
    wire = [(x, 55, 40, 2) for x in range(90)]
    echoes = [(70, 20, -9, 2), (70.6, 20.3, -9.2, 2), (10, 60, -30, 2)]
    out = result(run, np.vstack([rows, wire, echoes]))
    codes = np.array(out.classification)
    assert (codes[: len(rows)][~roof] == 2).all()
    assert (codes[: len(rows)][roof] != 2).all()
    assert (codes[: len(rows)][within(rows, 30, 30, 10)] == 6).all()
    assert codes[len(rows) :].tolist() == [1] * 90 + [7] * 3
    np.testing.assert_array_equal(np.array(CODES)[out.label], codes)
    np.testing.assert_allclose(out.confidence[-93:], 3 / (np.exp(5) + 3), rtol=1e-4)


def test_a_mesa_a_pit_a_cliff_and_a_courtyard_stay_ground(run):
    rows = hillside()
    rows[within(rows, 15, 15, 8), 2] += 9
    rows[within(rows, 15, 50, 8), 2] -= 9
    rows[rows[:, 0] > 75.3, 2] += 20
    rows[within(rows, 50, 35, 14) & ~within(rows, 50, 35, 4), 2:] = 25, 6
    np.testing.assert_array_equal(result(run, rows).classification, rows[:, 3])


@pytest.mark.parametrize("side", [6, 20, 50, 110])
def test_one_false_roof_does_not_take_a_small_tiles_ground(run, side):
    rows = hillside((side, side))
    rows[within(rows, 3, 3, 0.7), 3] = 6
    assert (np.array(result(run, rows).classification)[~within(rows, 3, 3, 1.3)] == 2).all()


def test_the_middle_of_a_hall_of_100_m_is_roof(run):
    rows = hillside((130, 60), density=1)
    hall = (abs(rows[:, 0] - 65) < 55) & (abs(rows[:, 1] - 30) < 20)
    rows[hall, 2] = 40
    rows[hall & ((abs(rows[:, 0] - 65) > 50) | (abs(rows[:, 1] - 30) > 15)), 3] = 6
    np.testing.assert_array_equal(result(run, rows).classification, np.where(hall, 6, 2))


def test_heights_are_above_a_plane_also_across_a_wide_building(run):
    rows = hillside()
    lift = 7.5 * within(rows, 40, 35, 18)
    rows[:, 2] += lift
    rows[lift > 0, 3] = 6
    heights = result(run, rows, HEIGHT).height_above_ground
    inner = within(rows, 45, 35, 32)
    np.testing.assert_allclose(heights[inner], lift[inner], atol=0.03)
    np.testing.assert_allclose(heights, lift, atol=0.3)  # The terrain is level beyond its edge.
    in_feet = result(run, rows, HEIGHT, "--units", "ft").height_above_ground
    np.testing.assert_allclose(in_feet[inner], lift[inner], atol=0.1)


def test_far_from_any_ground_there_is_no_height(run):
    rows = np.vstack([hillside((10, 10)), (300, 5, 3, 6)])
    heights = result(run, rows, HEIGHT).height_above_ground
    assert np.isnan(heights).tolist() == [False] * 200 + [True]


def test_a_checked_ground_stays_as_it_is_and_gives_the_heights(run):
    checked = hillside((30, 30))
    checked[:, 3] = 1  # The model takes it for something else, and the grass for ground.
    grass = checked + np.array([0, 0, 0.5, 1])
    codes = np.repeat([2, 0], len(checked))
    options = "--keep-classes", 2, HEIGHT
    out = result(run, np.vstack([checked, grass]), *options, classification=codes)
    np.testing.assert_array_equal(out.classification, np.repeat([2, 1], len(checked)))
    inner = np.tile(within(checked, 15, 15, 12), 2)
    np.testing.assert_allclose(out.height_above_ground[inner], 0.5 * (codes == 0)[inner], atol=0.03)


def test_heights_are_not_above_a_bridge_that_keeps_its_class(run):
    rows = hillside((30, 30))
    deck = within(rows, 15, 15, 9)
    rows[deck, 2] += 1  # The model takes it for ground.
    out = result(run, rows, HEIGHT, classification=17 * deck)
    np.testing.assert_allclose(out.height_above_ground[deck], 1, atol=0.03)


def rough_survey():
    """Terraces, roofs and specks of all sizes, with many wrong classes."""
    rng, rows = np.random.default_rng(1), hillside((620, 30), density=1)
    for x, y, half in rng.uniform(0, [620, 30, 4], (150, 3)) ** [1, 1, 2]:
        inside = within(rows, x, y, half)
        rows[inside, 2] += rng.normal(1, 4)
        rows[inside, 3] = rng.choice([2, 2, 6, 1])
    return rows


@pytest.mark.slow
def test_tiles_and_a_mosaic_have_the_bits_of_a_whole_run(run):
    rows = rough_survey()
    whole = result(run, rows, HEIGHT)
    assert 100 < (whole.classification != rows[:, 3]).sum() < len(rows) / 4
    run("in.las", "-o", "tiled.las", "--tile", 37, HEIGHT)
    assert Path("tiled.las").read_bytes() == Path("out.las").read_bytes()
    strips = rows[:, 0] // 155.5
    for strip in range(4):
        write_las(f"in/{strip}.las", rows[strips == strip])
    run("in", "--mosaic", "--format", "las", "-o", "mosaic", HEIGHT)
    for strip in range(4):
        found = laspy.read(f"mosaic/{strip}.las").points.array
        assert found.tobytes() == whole.points.array[strips == strip].tobytes()


def test_a_mosaic_is_redone_only_if_its_lowest_point_moves(cli, run):
    rows = hillside((10, 10))
    job = "run", "net.yaml", "in", "--mosaic", "--format", "las", "-o", "out"
    write_las("in/a.las", rows)
    write_las("in/b.las", rows, corner=(2000, 0, 5))
    cli(*job)
    write_las("in/b.las", rows, corner=(2000, 0, 3))
    assert redone(cli, *job) == ["b"]
    write_las("in/b.las", rows, corner=(2000, 0, -3))
    assert redone(cli, *job) == ["a", "b"]
    assert len(outputs("out")) == 2


@pytest.mark.parametrize(
    "options", ["-o o.npz", "-o o.las --extra-fields none", "-o o.las --channels scores"]
)
def test_heights_need_a_labelled_cloud_with_added_fields(cli, run, options):
    write_las("in.las", hillside((5, 5)))
    cli.refuses("run", "net.yaml", "in.las", HEIGHT, *options.split(), says=[HEIGHT])
