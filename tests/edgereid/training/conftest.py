import pytest

from edgereid.data.synthetic import write_synthetic_dataset


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    """Eight training identities, for runs whose accuracy does not matter."""
    write_synthetic_dataset(root := tmp_path_factory.mktemp("small-dataset"), train=8, test=0, frames=2)
    return root
