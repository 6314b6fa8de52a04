import numpy as np
import pytest

from spcli import PointCloud, SpcliError


def test_a_table_or_a_structured_array_is_a_cloud():
    cloud = PointCloud(np.float32([[1, 2, 3, 4], [5, 6, 7, 8]]))
    assert (cloud.xyz.tolist(), cloud["column3"].tolist()) == ([[1, 2, 3], [5, 6, 7]], [4, 8])
    assert PointCloud([[1, 2, 3]])["z"].tolist() == [3]
    records = np.array([(1, 2, 3, 9)], [("X", "f4"), ("Y", "f4"), ("Z", "f4"), ("ring", "u1")])
    assert list(PointCloud(records).fields) == ["x", "y", "z", "ring"]


@pytest.mark.parametrize(
    "wrong", [np.zeros((4, 2)), np.zeros(3), [[1, 2, 3], [4]], None, "a.laz", {0: [1]}, [["a"] * 3]]
)
def test_anything_else_is_refused(wrong):
    with pytest.raises(SpcliError):
        PointCloud(wrong)
