"""The policies in docs/stores.md suffice, as MinIO enforces them on credentials from its own STS."""

import json
import re
from pathlib import Path

import boto3
import pytest
from store_shell import MIB, noise

pytestmark = pytest.mark.real_s3

MANUAL = Path(__file__).parents[2] / "docs/stores.md"


@pytest.fixture
def role(minio, bucket):
    """role(allowed) is the variables for the manual's policy, with only the actions that pass."""
    session = boto3.Session(minio.access_key, minio.secret_key, region_name="us-east-1")
    sts = session.client("sts", endpoint_url=minio.endpoint)
    text = re.search(r"```json\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]

    def assume(allowed):
        policy = json.loads(text.replace("BUCKET", bucket).replace("PREFIX", "run"))
        statements = [
            each | {"Action": list(filter(allowed, each["Action"]))} for each in policy["Statement"]
        ]
        policy["Statement"] = [each for each in statements if each["Action"]]
        arn = "arn:minio:iam:::role/any"
        keys = sts.assume_role(RoleArn=arn, RoleSessionName="test", Policy=json.dumps(policy))["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    return assume


def test_trainer_pruner_and_restorer(cli, role, bucket, open_uploads, tmp_path):
    pruner = role(lambda _: True)
    trainer = role(lambda action: not re.search("List.*Multipart", action))
    restorer = role(lambda action: action in ("s3:ListBucket", "s3:GetObject"))
    root, model = f"s3://{bucket}/run", tmp_path / "model"
    model.mkdir()
    (model / "weights").write_bytes(noise(6 * MIB))

    cli("doctor", root, env=pruner)
    for step in (1, 2, 3):
        assert (
            "warning"
            not in cli("save", model, root, "--step", step, "--part-size", "5MiB", env=trainer).stderr
        )
    assert "s3:PutObject" in cli("save", model, root, "--step", 4, env=restorer, status=1).stderr
    assert "403" in cli("save", model, f"s3://{bucket}/other", "--step", 1, env=pruner, status=1).stderr
    cli("prune", root, "--keep", 1, env=pruner)
    assert [item["step"] for item in json.loads(cli("ls", root, "--json", env=restorer).stdout)] == [3]
    cli("restore", root, tmp_path / "restored", env=restorer)
    assert (tmp_path / "restored/weights").read_bytes() == noise(6 * MIB)
    cli("cp", root, f"{root}/copied", env=pruner)
    cli("cp", root, tmp_path / "copied", env=restorer)
    assert open_uploads() == []


def test_a_role_from_a_real_sts(cli, bucket, tmp_path):
    (tmp_path / "config").write_text("""
        [profile train]
        role_arn = arn:minio:iam:::role/any
        credential_source = Environment
    """)
    done = cli("doctor", f"s3://{bucket}", "--profile", "train", env={"AWS_CONFIG_FILE": tmp_path / "config"})
    assert 'from role "arn:minio:iam:::role/any"' in done.stdout
