import pytest

from compass.data.storage.location import open_file_system
from harness.object_store import BUCKET, find_weed, start_object_store
from harness.ray_nodes import start_ray_nodes


@pytest.fixture(scope="package")
def bucket():
    """The URL of a bucket. This process and its children get the server's environment."""
    if not find_weed():
        pytest.skip("SeaweedFS (`weed`) is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with start_object_store() as env:
            for name, value in env.items():
                patch.setenv(name, value)
            yield f"s3://{BUCKET}"
    open_file_system.cache_clear()


@pytest.fixture(scope="package")
def nodes(bucket):
    with start_ray_nodes([1, 1]) as running:
        yield running
