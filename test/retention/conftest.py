import pytest
from fault_proxy import FaultProxy
from retention_runs import Run


@pytest.fixture
def run(cli, minio, bucket, tmp_path):
    return Run(cli, minio, bucket, tmp_path)


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.endpoint) as started:
        yield started
