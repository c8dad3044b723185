import pytest
from launch import Cluster


@pytest.fixture
def on_minio(build, minio, bucket):
    with Cluster(build, f"s3://{bucket}/run", minio.env) as cluster:
        yield cluster


@pytest.fixture
def in_folder(build, tmp_path):
    with Cluster(build, tmp_path / "run") as cluster:
        yield cluster


@pytest.fixture(params=["notes", "broadcast", "all_gather"])
def meeting(request, tmp_path_factory):
    """meeting() gives the options by which one launch's ranks find each other."""

    def options():
        if request.param == "notes":
            return {}
        return {
            "meeting": str(tmp_path_factory.mktemp("meeting")),
            "all_gather": request.param == "all_gather",
        }

    return options
