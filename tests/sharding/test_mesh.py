import pytest

from bertjax import UserError
from bertjax.sharding.mesh import make_mesh


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        ("", (8, 1, 1)),
        ("tensor=2, fsdp=2", (2, 2, 2)),
        ("data=2", (2, 1, 1)),
        ("fsdp=8", (1, 8, 1)),
    ],
)
def test_data_takes_the_devices_that_are_left(spec, shape):
    assert make_mesh(spec).devices.shape == shape


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("data=4,fsdp=4", "needs 16 devices, and there are 8"),
        ("tensor=3", "a multiple of 3"),
        ("tensr=2", "Did you mean tensor"),
        ("2x2x2", "Write it as"),
        ("data=0", "Write it as"),
    ],
)
def test_a_bad_mesh_is_explained(spec, message):
    with pytest.raises(UserError, match=message):
        make_mesh(spec)
