"""Each source of credentials, against a stand-in on loopback."""

import datetime
import itertools
import json
import os
import random
import time
import urllib.parse

import botocore.exceptions
import botocore.session
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from fault_proxy import Reply, delay, error, stall
from store_shell import PART, StoreError, noise

ROLE = "arn:aws:iam::123456789012:role/train"
HOUR = 3600


def expiry(seconds):
    moment = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=seconds)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def issued(number):
    return [f"ASIA{number}", f"secret{number}", f"token/{number}+="]


def issuer(token="Token"):
    """Gives new keys at each call. Each lasts an hour longer than the last."""
    numbers = itertools.count(1)

    def issue():
        number = next(numbers)
        fields = zip(("AccessKeyId", "SecretAccessKey", token), issued(number), strict=True)
        return dict(fields, Expiration=expiry(number * HOUR))

    return issue


def form_of(request):
    return dict(urllib.parse.parse_qsl(request.body.decode()))


def signer_of(request, secrets):
    """The access key that signed an STS request, after botocore has checked the signature."""
    key = request.headers["authorization"].split("Credential=")[1].split("/")[0]
    names = request.headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
    copy = AWSRequest("POST", f"http://{request.headers['host']}/", {n: request.headers[n] for n in names})
    copy.context["timestamp"], copy.data = request.headers["x-amz-date"], request.body
    auth = SigV4Auth(Credentials(key, secrets[key]), "sts", "us-east-1")
    assert auth.payload(copy) == request.headers["x-amz-content-sha256"]
    signature = auth.signature(auth.string_to_sign(copy, auth.canonical_request(copy)), copy)
    assert request.headers["authorization"].endswith(f"Signature={signature}")
    return key


@pytest.fixture
def sts(stand_in):
    issue = issuer("SessionToken")

    def answer(request):
        action = form_of(request)["Action"]
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in issue().items())
        result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
        return Reply(body=f'<{action}Response xmlns="urn:sts">{result}</{action}Response>'.encode())

    return stand_in(answer)


@pytest.fixture
def container(stand_in):
    issue = issuer()
    return stand_in(lambda _: Reply(body=json.dumps(issue()).encode()))


@pytest.fixture
def instance(stand_in):
    issue = issuer()

    def answer(request):
        if request.method == "PUT":
            assert request.target == "/latest/api/token"
            assert int(request.headers["x-aws-ec2-metadata-token-ttl-seconds"]) > 0
            return Reply(body=b"session==")
        role = request.target.removeprefix("/latest/meta-data/iam/security-credentials/")
        return Reply(body={"": lambda: "train\n", "train": lambda: json.dumps(issue())}[role]().encode())

    return stand_in(answer)


def first(server, fault, times=1):
    """Puts a fault before the stand-in's usual answer."""
    server.on("*", fault, times=times)
    server.rules.insert(0, server.rules.pop())


def instance_env(server):
    return {"AWS_EC2_METADATA_DISABLED": None, "AWS_EC2_METADATA_SERVICE_ENDPOINT": server.endpoint + "/"}


@pytest.fixture
def client(shell, tmp_path, proxy, bucket, sts):
    """client(env, config, credentials) opens a store that has no keys but those."""

    def start(env=None, config="", credentials="", **options):
        (tmp_path / ".aws").mkdir(exist_ok=True)
        (tmp_path / ".aws/config").write_text(config)
        (tmp_path / ".aws/credentials").write_text(credentials)
        base = {"HOME": tmp_path, "AWS_CONFIG_FILE": None, "AWS_SHARED_CREDENTIALS_FILE": None}
        base |= {"AWS_ENDPOINT_URL_S3": proxy.endpoint, "AWS_ENDPOINT_URL_STS": sts.endpoint}
        return shell(base | (env or {})).open(f"s3://{bucket}/run", **options)

    return start


@pytest.fixture
def helper(tmp_path):
    """helper(script) is a config file whose credential_process runs that shell script."""

    def write(script):
        path = tmp_path / "get keys"
        path.write_text(f"#!/bin/sh\ncd '{tmp_path}'\n{script}\n")
        path.chmod(0o700)
        return f"[default]\ncredential_process = \"{path}\" 'two words' a\\ b $HOME --password=hunter2\n"

    return write


def printing(**fields):
    return f"echo '{json.dumps({'Version': 1, 'AccessKeyId': 'process', 'SecretAccessKey': 's'} | fields)}'"


def static(name, heading="default"):
    return f"[{heading}]\naws_access_key_id = {name}\naws_secret_access_key = s\n"


def test_the_order_of_the_sources(client, helper, tmp_path, container, instance):
    (tmp_path / "jwt").write_text("jwt")
    options = {"access_key_id": "option", "secret_access_key": "s"}
    variables = {"AWS_ACCESS_KEY_ID": "variable", "AWS_SECRET_ACCESS_KEY": "s"}
    web = {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "jwt", "AWS_ROLE_ARN": ROLE}
    task = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": container.endpoint}
    sources = [
        ("the options", {}, "", ""),
        ("the environment", variables, "", ""),
        ("role", {}, f"role_arn = {ROLE}\nsource_profile = base\n", static("base", "base")),
        ("web identity", web, "", ""),
        ("profile", {}, "", static("file")),
        ("the credential_process", {}, helper(printing()).removeprefix("[default]\n"), ""),
        ("profile", {}, static("config").removeprefix("[default]\n"), ""),
        ("the container", task, "", ""),
        ("the instance", instance_env(instance), "", ""),
    ]
    ids = []
    for index, (origin, *_) in enumerate(sources):
        _, envs, configs, files = zip(*sources[index:], strict=True)
        env = {name: value for each in envs for name, value in each.items()}
        store = client(
            env, "[default]\n" + "".join(configs), "".join(files), **(options if index == 0 else {})
        )
        ids.append(store.call("keys")[0])
        assert store.call("facts")["credentials"].startswith(origin)
    assert ids == ["option", "variable", "ASIA1", "ASIA2", "file", "process", "config", "ASIA1", "ASIA1"]


def test_generated_environments_agree_with_botocore(client, helper, stand_in, tmp_path, monkeypatch):
    """Every source gives a key that names it. Where botocore turns to a session of the AWS CLI, we refuse."""

    def keys(name, token="Token"):
        return {"AccessKeyId": name, "SecretAccessKey": "s", token: "t", "Expiration": expiry(HOUR)}

    def sts_answer(request):
        action, role = form_of(request)["Action"], form_of(request)["RoleArn"].split("/")[1]
        signer = request.headers.get("authorization", "=jwt/").split("=")[1].split("/")[0]
        fields = "".join(f"<{k}>{v}</{k}>" for k, v in keys(f"{role}-by-{signer}", "SessionToken").items())
        result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
        return Reply(body=f"<{action}Response>{result}</{action}Response>".encode())

    def machine_answer(request):
        name = request.target.rpartition("/")[2]
        return Reply(body=json.dumps(keys(name)).encode() if name in ("task", "instance") else b"instance")

    def found_by_botocore(profile):
        try:
            found = botocore.session.Session(profile=profile).get_credentials()
            return found and found.get_frozen_credentials().access_key
        except botocore.exceptions.BotoCoreError as refusal:
            print(refusal)  # shown if the test fails
            return None

    (tmp_path / "jwt").write_text("a.web.token")
    machine = stand_in(machine_answer).endpoint
    fixed = {"HOME": tmp_path, "AWS_DEFAULT_REGION": "us-east-1", "AWS_ENDPOINT_URL": machine}
    fixed |= {
        "AWS_ENDPOINT_URL_STS": stand_in(sts_answer).endpoint,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": machine,
    }
    fixed |= {"AWS_CONFIG_FILE": "${HOME}/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
    variables = [
        (0.1, {"AWS_ACCESS_KEY_ID": "variable", "AWS_SECRET_ACCESS_KEY": "s"}),
        (0.1, {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "jwt", "AWS_ROLE_ARN": f"{ROLE}-pod"}),
        (0.4, {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{machine}/task"}),
        (0.7, {"AWS_EC2_METADATA_DISABLED": "false"}),
        (0.3, {"AWS_PROFILE": "other"}),
    ]
    sso = "sso_start_url = http://127.0.0.1\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r\n"
    sessions = ["", "", "", sso, "login_session = me\n", helper(printing()).removeprefix("[default]\n")]
    roles = [
        "source_profile = other",
        "source_profile = default",
        f"web_identity_token_file = {tmp_path}/jwt",
    ]
    roles += [
        f"credential_source = {name}" for name in ("Environment", "EcsContainer", "Ec2InstanceMetadata")
    ]
    chance, outcomes = random.Random(2), set()
    for _ in range(300 if os.environ.get("S3CKPT_TEST_FULL") == "1" else 50):
        env = fixed | {k: v for odds, some in variables if chance.random() < odds for k, v in some.items()}
        config = credentials = ""
        for name in ("default", "other"):
            heading = f"profile {name}"
            config += static(f"config-{name}", heading) if chance.random() < 0.3 else f"[{heading}]\n"
            config += chance.choice(sessions)
            config += f"role_arn = {ROLE}-{name}\n{chance.choice(roles)}\n" * (chance.random() < 0.3)
            credentials += static(f"file-{name}", name) * (chance.random() < 0.3)
        profile = chance.choice([None, None, None, "other"])
        store = client(env, config, credentials, profile=profile)
        try:
            ours = store.call("keys")[0]
        except StoreError:
            ours = None
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, str(value))
            assert ours == found_by_botocore(profile), f"{env} {profile}\n{config}\n{credentials}"
        outcomes.add(ours)
    assert {None, "variable", "process", "task", "instance", "file-default", "config-other"} < outcomes


def test_a_session_of_the_aws_cli_is_used_through_the_profiles_process(client, helper):
    config = helper(printing()) + "sso_account_id = 1\n"
    assert client(config=config, credentials=static("old")).call("keys")[0] == "process"


def test_a_profile_that_the_caller_names_outranks_the_environment(client):
    variables = {"AWS_ACCESS_KEY_ID": "variable", "AWS_SECRET_ACCESS_KEY": "s", "AWS_PROFILE": "train"}
    assert client(variables, credentials=static("file", "train")).call("keys")[0] == "variable"
    assert client(variables, credentials=static("file", "train"), profile="train").call("keys")[0] == "file"


@pytest.mark.parametrize(
    ("env", "config", "words"),
    [
        ({}, "", "no credentials were found"),
        ({"AWS_ACCESS_KEY_ID": "id"}, "", "AWS_SECRET_ACCESS_KEY must be set"),
        (
            {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "hunter2\n"},
            "",
            "AWS_SECRET_ACCESS_KEY is not",
        ),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "/absent"}, "", "AWS_ROLE_ARN"),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "/absent", "AWS_ROLE_ARN": ROLE}, "", "token file /absent: No such"),
        ({}, f"role_arn = {ROLE}", "line 2: role_arn is not usable: it needs exactly one"),
        ({}, f"role_arn = {ROLE}\nsource_profile = absent", "line 3: source_profile"),
        ({}, f"role_arn = {ROLE}\nsource_profile = default", "circle"),
        ({}, f"role_arn = {ROLE}\ncredential_source = Environment", "no credentials to give"),
        ({}, f"role_arn = {ROLE}\nsource_profile = default\nmfa_serial = x", "line 4: mfa_serial"),
        ({}, "sso_session = work\nsso_account_id = 1", "export-credentials"),
        ({}, "login_session = arn:aws:iam::1:user/me", "line 2: login_session"),
        ({}, "credential_process = /absent --password=hunter2", "cannot start credential_process /absent"),
        ({}, "credential_process = echo 'hunter2", "line 2: credential_process is not usable: a quote"),
    ],
)
def test_a_broken_source_is_named_and_no_request_is_made(client, proxy, env, config, words):
    with pytest.raises(StoreError) as failure:
        client(env, f"[default]\n{config}\n").list()
    assert words in failure.value.message
    assert "hunter2" not in failure.value.message
    assert proxy.requests == []


def test_chained_roles(client, sts):
    config = f"""
        [default]
        role_arn = {ROLE}
        source_profile = middle
        external_id = a&b=c
        role_session_name = job-7
        duration_seconds = 7200
        [profile middle]
        role_arn = {ROLE}-middle
        source_profile = middle
    """
    assert client(config=config, credentials=static("base", "middle")).call("keys") == issued(1)
    assert form_of(sts.requests[0]) == {
        "Action": "AssumeRole",
        "Version": "2011-06-15",
        "RoleArn": ROLE,
        "ExternalId": "a&b=c",
        "RoleSessionName": "job-7",
        "DurationSeconds": "7200",
    }
    config = config.removesuffix("middle\n    ") + "base"
    assert client(config=config, credentials=static("base", "base")).call("keys") == issued(3)
    secrets = {"base": "s", "ASIA2": "secret2"}
    assert [signer_of(request, secrets) for request in sts.requests] == ["base", "base", "ASIA2"]
    assert [form_of(request)["RoleArn"] for request in sts.requests[1:]] == [f"{ROLE}-middle", ROLE]
    assert sts.requests[2].headers["x-amz-security-token"] == issued(2)[2]


@pytest.mark.parametrize("source", ["EcsContainer", "Ec2InstanceMetadata"])
def test_a_role_on_top_of_the_machines_own(client, sts, container, instance, source):
    env = instance_env(instance) | {"AWS_CONTAINER_CREDENTIALS_FULL_URI": container.endpoint}
    client(env, f"[default]\nrole_arn = {ROLE}\ncredential_source = {source}").call("keys")
    assert signer_of(sts.requests[0], {"ASIA1": "secret1"}) == "ASIA1"
    assert bool(container.requests) != bool(instance.requests) == (source == "Ec2InstanceMetadata")


def test_web_identity_is_renewed_early_with_the_newest_token(client, sts, tmp_path):
    (tmp_path / "jwt").write_text("first+jwt\n")
    store = client({"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "jwt", "AWS_ROLE_ARN": ROLE})
    assert store.call("keys") == store.call("keys", later=HOUR - 16 * 60) == issued(1)
    (tmp_path / "jwt").write_text("second")
    assert store.call("keys", later=HOUR - 5 * 60) == issued(2)
    assert [form_of(request)["WebIdentityToken"] for request in sts.requests] == ["first+jwt", "second"]
    assert "authorization" not in sts.requests[0].headers


def test_sts_is_retried_when_busy_and_quoted_when_it_refuses(client, sts, tmp_path):
    def refusal(status, code):
        details = f"<Code>{code}</Code><Message>no: secret-jwt</Message>"
        body = f"<ErrorResponse><Error>{details}</Error></ErrorResponse>"
        return lambda _: Reply(status, body=body.encode())

    (tmp_path / "jwt").write_text("secret-jwt")
    config = f"[default]\nrole_arn = {ROLE}\nweb_identity_token_file = {tmp_path / 'jwt'}"
    first(sts, refusal(400, "Throttling"), times=2)
    assert client(config=config).call("keys") == issued(1)
    first(sts, refusal(403, "AccessDenied"))
    with pytest.raises(StoreError, match=r"denied.*role/train.*403 AccessDenied: no: \*+\. .*trust policy"):
        client(config=config).list()


def test_the_container_endpoint(client, container, tmp_path, stand_in):
    web_proxy = stand_in(lambda _: Reply(502))
    env = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{container.endpoint}/v1/credentials?id=7"}
    env |= {"AWS_CONTAINER_AUTHORIZATION_TOKEN": "Basic fixed", "http_proxy": web_proxy.endpoint}
    env |= {"no_proxy": None, "NO_PROXY": None}
    assert client(env).call("keys") == issued(1)
    (tmp_path / "token").write_text("first\n")
    store = client(env | {"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": tmp_path / "token"})
    assert store.call("keys") == issued(2)
    (tmp_path / "token").write_text("second")
    assert store.call("keys", later=2 * HOUR) == issued(3)
    assert [request.headers["authorization"] for request in container.requests] == [
        "Basic fixed",
        "first",
        "second",
    ]
    assert (container.requests[0].target, web_proxy.requests) == ("/v1/credentials?id=7", [])


def test_instance_metadata(client, instance):
    assert client(instance_env(instance)).call("keys") == issued(1)
    tokens = [request.headers.get("x-aws-ec2-metadata-token") for request in instance.requests]
    assert tokens == [None, "session==", "session=="]
    with pytest.raises(StoreError, match="no credentials"):
        client(instance_env(instance) | {"AWS_EC2_METADATA_DISABLED": "TRUE"}).call("keys")
    assert len(instance.requests) == 3


@pytest.mark.parametrize("fault", [error(405), stall])
def test_instance_metadata_without_sessions(client, instance, fault):
    first(instance, fault)
    assert client(instance_env(instance)).call("keys") == issued(1)
    first(instance, error(405))
    with pytest.raises(StoreError, match="hop limit"):
        client(instance_env(instance) | {"AWS_EC2_METADATA_V1_DISABLED": "true"}).call("keys")


def test_the_timeout_and_attempts_of_instance_metadata(client, instance):
    def on_get(fault):
        return lambda request: fault(request) if request.method == "GET" else None

    first(instance, on_get(delay(1.3)), times=2)
    assert client(instance_env(instance), "[default]\nmetadata_service_timeout = 5").call("keys") == issued(1)
    first(instance, on_get(error(404)), times=3)
    assert client(instance_env(instance) | {"AWS_METADATA_SERVICE_NUM_ATTEMPTS": 3}).call("keys") == issued(2)
    first(instance, on_get(stall), times=2)
    assert client(instance_env(instance) | {"AWS_METADATA_SERVICE_NUM_ATTEMPTS": 2}).call("keys") == issued(3)
    with pytest.raises(StoreError, match="AWS_METADATA_SERVICE_TIMEOUT is not usable"):
        client(instance_env(instance) | {"AWS_METADATA_SERVICE_TIMEOUT": "5s"}).call("keys")


@pytest.mark.parametrize("status", [400, 403, 404])
def test_an_agent_that_does_not_know_the_pod_yet(client, container, status):
    first(container, error(status))
    assert client({FULL: container.endpoint}).call("keys") == issued(1)


def test_an_instance_without_a_role(client, instance):
    first(instance, lambda request: Reply(404) if request.method == "GET" else None, times=None)
    with pytest.raises(StoreError, match="no credentials were found"):
        client(instance_env(instance)).call("keys")


FULL, RELATIVE = "AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"


@pytest.mark.parametrize(
    ("env", "urls"),
    [
        ({"AWS_EC2_METADATA_DISABLED": None}, [None, "http://169.254.169.254/latest/"]),
        (
            {"AWS_EC2_METADATA_DISABLED": None, "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE": "IPv6"},
            [None, "http://[fd00:ec2::254]/latest/"],
        ),
        ({RELATIVE: "/v2/x", FULL: "http://localhost/y"}, ["http://169.254.170.2/v2/x", None]),
        ({FULL: "http://169.254.170.23/v1"}, ["http://169.254.170.23/v1", None]),
        ({FULL: "http://[fd00:ec2::23]/v1"}, ["http://[fd00:ec2::23]/v1", None]),
        ({FULL: "https://keys.test/v1"}, ["https://keys.test/v1", None]),
        ({FULL: "http://keys.test/v1"}, None),
        ({FULL: "http://localhost.test/v1"}, None),
        ({FULL: "http://127.0.0.1.test/v1"}, None),
        ({FULL: "http://localhost@keys.test/v1"}, None),
        ({RELATIVE: ".test/v1"}, None),
    ],
)
def test_metadata_addresses_are_computed_without_being_contacted(client, env, urls):
    if urls:
        assert client(env).call("metadata_urls") == urls
    else:
        with pytest.raises(StoreError, match=r"invalid: AWS_CONTAINER_CREDENTIALS_\w+ is not usable"):
            client(env).call("metadata_urls")


def test_the_process_gets_its_words_and_nothing_else_of_ours(client, helper, tmp_path):
    script = (
        "printf '%s\\n' \"$@\" > words; cat; ls -l /proc/self/fd > files; cat /proc/self/status > state; "
    )
    keys = printing(SessionToken="t", Expiration="2099-01-01T00:00:00.123456+01:00")
    assert client(config=helper(script + keys)).call("keys") == ["process", "s", "t"]
    assert (tmp_path / "words").read_text().splitlines() == [
        "two words",
        "a b",
        "$HOME",
        "--password=hunter2",
    ]
    assert "socket" not in (tmp_path / "files").read_text()
    assert "SigBlk:\t0000000000000000" in (tmp_path / "state").read_text()


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo hunter2; echo hunter2 >&2; exit 3", "ended with status 3"),
        ("echo hunter2", "not a JSON object"),
        (printing(Version=2), "Version"),
        (printing(SecretAccessKey=None), "is missing"),
        (printing(Expiration="tomorrow"), "ISO 8601"),
        (printing(SessionToken="hunter2 x"), "holds a space"),
        ("yes hunter2", "printed too much"),
    ],
)
def test_a_process_that_fails(client, helper, capfd, script, words):
    with pytest.raises(StoreError) as failure:
        client(config=helper(script)).list()
    assert failure.value.status == "denied"
    assert words in failure.value.message
    assert "hunter2" not in failure.value.message + capfd.readouterr().err


def test_a_process_that_hangs_is_ended_with_the_call(client, helper, tmp_path):
    with pytest.raises(StoreError, match="timeout"):
        client(config=helper("echo $$ > pid; exec sleep 100")).list(deadline=1)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_failed_renewal_keeps_the_keys_and_the_identity(client, container, instance):
    store = client(instance_env(instance) | {FULL: container.endpoint})
    store.call("keys")
    first(container, error(404))
    assert store.call("keys", later=HOUR - 300) == store.call("keys", later=HOUR - 299) == issued(1)
    assert "cannot renew the credentials" in store.log[-1]
    time.sleep(1.1)
    assert store.call("keys", later=HOUR - 200) == issued(2)
    assert (len(container.requests), instance.requests) == (3, [])


@pytest.fixture
def expire(proxy, resign):
    """expire(n) has the store take any token, but the first of them only until it has seen n parts."""

    def start(parts):
        def check(request):
            if request.headers["x-amz-security-token"] == issued(1)[2] and proxy.count("UploadPart") > parts:
                return error(400, "ExpiredToken")(request)
            return resign(request)

        proxy.on("*", check, times=None)

    return start


@pytest.mark.parametrize("outage", [0, pytest.param(2, marks=pytest.mark.full)])
def test_a_token_that_expires_in_the_middle_of_an_upload(client, container, expire, stored, outage):
    store = client({FULL: container.endpoint})
    store.call("keys")
    expire(parts=1)
    first(container, error(404), times=outage)
    data = noise(4 * PART)
    store.upload("k", data, threads=4)
    assert stored("k") == data
    assert len(container.requests) == 2 + outage
    assert not any(secret in line for line in store.log for secret in issued(1)[1:] + issued(2)[1:])


def test_a_credentials_file_is_read_again_when_its_token_expires(client, expire, tmp_path, stored):
    def file_of(number):
        return "[default]\naws_access_key_id={}\naws_secret_access_key={}\naws_session_token={}".format(
            *issued(number)
        )

    store = client(credentials=file_of(1))
    expire(parts=0)
    with pytest.raises(StoreError, match=r'denied.*token from profile "default" has expired'):
        store.upload("k", b"data")
    (tmp_path / ".aws/credentials").write_text(file_of(2))
    time.sleep(1.1)
    store.upload("k", b"data")
    assert stored("k") == b"data"
