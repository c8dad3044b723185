"""Config files as people write them: we find what botocore finds, or name the line."""

import re

import botocore.configprovider
import botocore.session
import pytest
from store_shell import StoreError

KEYS = "aws_access_key_id = AKIA{0}\naws_secret_access_key = se/cr+et{0}==\n"
SAMPLES = {
    "default": ("[default]\nregion = eu-west-1\noutput = json\n", "[default]\n" + KEYS.format(1), {}),
    "named": (
        "[default]\nregion = us-west-1\n\n[profile train]\nregion = eu-north-1\nendpoint_url = http://a.test:9000\n"
        "s3 =\n    max_concurrent_requests = 20\n    addressing_style = virtual\n",
        f"[default]\n{KEYS.format(1)}\n[train]\n{KEYS.format(2)}aws_session_token = to=ken\n",
        {"AWS_PROFILE": "train"},
    ),
    "services": (
        f"[profile my run]\nregion = no\n[profile 'my run']\nservices = local\nendpoint_url = http://a.test\n"
        f"{KEYS.format(3)}[services local]\nsts =\n  endpoint_url = http://b.test\n"
        "s3 =\n  endpoint_url = https://c.test/s3\n",
        "[profile my run]\n" + KEYS.format(4),
        {"AWS_PROFILE": "my run"},
    ),
    "both files": (
        f"[default]\nregion = us-west-1\n[profile default]\nregion = us-west-2\n{KEYS.format(5)}"
        "aws_session_token = unused\nendpoint_url = http://a.test\n",
        f"[DEFAULT]\nregion = ap-south-1\n[default]\n{KEYS.format(6)}",
        {},
    ),
    "variables": (
        "[default]\nregion = us-west-1\nendpoint_url = http://a.test\n[profile other]\n" + KEYS.format(7),
        "[default]\n" + KEYS.format(8),
        {
            "AWS_DEFAULT_PROFILE": "other",
            "AWS_PROFILE": "default",
            "AWS_DEFAULT_REGION": "ca-central-1",
            "AWS_ENDPOINT_URL": "http://b.test",
            "AWS_ENDPOINT_URL_S3": "http://c.test",
        },
    ),
    "ignored endpoint": (
        "[default]\nregion = us-west-1\nendpoint_url = http://a.test\n"
        "ignore_configured_endpoint_urls = True\n",
        "[default]\n" + KEYS.format(9),
        {},
    ),
}


def lines(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text, flags=re.MULTILINE)


HARMLESS = {
    "as it is": lambda text: text,
    "CRLF": lines("\n", "\r\n"),
    "CR": lines("\n", "\r"),
    "no last line end": str.rstrip,
    "no spaces": lines(" = ", "="),
    "wide spaces": lines(" = ", " \t =\t  "),
    "no-break spaces": lines(" = ", "\xa0=\xa0"),
    "colons": lines(r"^(\w+) =", r"\1:"),
    "trailing spaces": lines("$", " \t"),
    "blank lines": lines("\n", "\n\n  \n"),
    "comments": lines("^", "# région = [x]\n  ; too\n"),
    "comment after a heading": lines(r"\]$", "] # work"),
    "upper-case keys": lines(r"^\w+", lambda match: match[0].upper()),
    "all indented": lines("^", "    "),
    "tabs": lines("^ +", "\t"),
    "wide heading": lines(r"^\[profile ", "[profile \t "),
    "unknown keys": lines(r"\]$", "]\ncli_pager =\nnote = a = b ; c\n  and more"),
}
SLIPS = {
    "comment after a value": lines(r"^(aws_secret.*)$", r"\1 # prod"),
    "comment after the region": lines(r"^(aws_access.*|region.*)$", r"\1  ; home"),
    "quotes": lines(r"^(aws_secret\w+) = (.*)$", r'\1 = "\2"'),
    "stray indent": lines("^aws_secret", "  aws_secret"),
    "no heading": lambda text: "region = x\n" + text,
    "open heading": lines(r"\]$", ""),
    "no equals sign": lines("^aws_secret.*", "se/cr+et"),
    "key twice": lines("^(aws_secret.*)$", r"\1\n\1"),
    "section twice": lambda text: text + text,
    "no secret": lines("^aws_secret.*", ""),
    "shell exports": lines("^aws_secret", "export aws_secret"),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(sample, change, encoding="utf-8"):
        config, credentials, env = SAMPLES[sample]
        for variable, text in (("AWS_CONFIG_FILE", config), ("AWS_SHARED_CREDENTIALS_FILE", credentials)):
            (tmp_path / variable).write_bytes(change(text).encode(encoding))
            monkeypatch.setenv(variable, str(tmp_path / variable))
        for name, value in env.items():
            monkeypatch.setenv(name, value)

    return write


def found_by_botocore():
    session = botocore.session.Session()
    keys, region = session.get_credentials(), session.get_config_variable("region")
    provider = botocore.configprovider.ConfiguredEndpointProvider(
        session.full_config, session.get_scoped_config(), "s3"
    )
    endpoint = None if session.get_config_variable("ignore_configured_endpoint_urls") else provider.provide()
    style = (session.get_config_variable("s3") or {}).get("addressing_style")
    return (
        [keys.access_key, keys.secret_key, keys.token or ""],
        region,
        endpoint or f"https://s3.{region}.amazonaws.com",
        style == "virtual" or not endpoint,
    )


def found_by_us(shell):
    store = shell().open("s3://bucket")
    facts = store.call("facts")
    return store.call("keys"), facts["region"], facts["endpoint"], facts["virtual_hosted"]


@pytest.mark.parametrize("sample", SAMPLES)
def test_harmless_variants_agree_with_botocore(shell, lay_out, monkeypatch, sample):
    # botocore takes a missing region as an error only later, and we as us-east-1.
    if sample == "services":
        monkeypatch.setenv("AWS_DEFAULT_REGION", "auto")
    for name, change in HARMLESS.items():
        lay_out(sample, change)
        assert found_by_us(shell) == found_by_botocore(), name


@pytest.mark.parametrize("sample", ["default", "named"])
def test_a_byte_order_mark_is_forgiven(shell, lay_out, sample):
    lay_out(sample, HARMLESS["CRLF"])
    expected = found_by_botocore()
    lay_out(sample, HARMLESS["CRLF"], "utf-8-sig")
    assert found_by_us(shell) == expected
    lay_out(sample, HARMLESS["CRLF"], "utf-16")
    with pytest.raises(StoreError, match="line 1: this is not UTF-8"):
        found_by_us(shell)


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_names_its_line_and_never_quotes_it(shell, lay_out, slip):
    for sample in ("default", "named"):
        lay_out(sample, SLIPS[slip])
        with pytest.raises(StoreError, match=r"invalid: /\S+_FILE, line \d+: ") as failure:
            found_by_us(shell)
        assert "cr+et" not in failure.value.message


def test_the_line_is_the_right_one(shell, lay_out):
    lay_out("named", lambda text: HARMLESS["CRLF"](text.replace("eu-north-1", "eu-north-1 # Stockholm")))
    with pytest.raises(
        StoreError, match="AWS_CONFIG_FILE, line 5: region is not usable: a comment must have"
    ):
        found_by_us(shell)


def test_the_order_of_regions(shell, lay_out):
    lay_out("variables", str)
    assert shell({"AWS_REGION": ""}).open("s3://b").call("facts")["region"] == "ca-central-1"
    assert shell({"AWS_REGION": "first"}).open("s3://b").call("facts")["region"] == "first"
    assert shell({"AWS_REGION": "first"}).open("s3://b", region="given").call("facts")["region"] == "given"
