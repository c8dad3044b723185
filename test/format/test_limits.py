"""Input past each limit is refused, with the reason, by a command that may use little memory."""

import resource
import struct

import pytest
import s3ckpt
import zstandard
from reader import SEAL
from tampering import change, replace_catalog, rewrite, uints

CAP = 192 << 20


@pytest.fixture
def refusal(cli):
    def cap():
        resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))

    return lambda *arguments, status=1, **more: cli(*arguments, status=status, preexec_fn=cap, **more).stderr


@pytest.fixture
def manifest(tmp_path, refusal):
    (tmp_path / "file").write_text("data")
    refusal("save", tmp_path / "file", tmp_path / "root", "--step", 1, status=0)
    refusal("verify", tmp_path / "root", status=0)
    return next(tmp_path.glob("root/1steps/manifest-*"))


WRITER = uints(1, 0, 0, 9, 9, 0, 0)
LAYOUT = uints(1, 0, 0)


def entry(name=b"w", shape=(0,)):
    return WRITER + LAYOUT + uints(1) + name + uints(0, 3, 0x801, len(shape), *shape, 0, 0, 0)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(uints(2**20 + 2) + bytes(8 << 20), id="ranks"),
        pytest.param(WRITER[:-1] + uints(2**20 + 1) + bytes(8 << 20), id="objects"),
        pytest.param(WRITER + uints(2**22 + 1) + bytes(16 << 20), id="layouts"),
        pytest.param(WRITER + LAYOUT + uints(2**22 + 1) + bytes(16 << 20), id="entries"),
        pytest.param(entry(name=b"n" * 4097), id="name"),
        pytest.param(entry(shape=(0,) * 9), id="dimensions"),
        pytest.param(entry(shape=(2**31, 2**31)), id="size"),
    ],
)
def test_a_catalog_past_a_limit(manifest, refusal, content):
    replace_catalog(manifest, zstandard.compress(entry(name=b"n" * 4096, shape=(0,) * 8)))
    refusal("inspect", manifest.parent, status=0)
    replace_catalog(manifest, zstandard.compress(content))
    assert "past a limit" in refusal("inspect", manifest.parent)


def test_a_catalog_that_unpacks_to_too_much(manifest, refusal):
    packer = zstandard.ZstdCompressor().compressobj(size=513 << 20)
    replace_catalog(
        manifest, b"".join([*(packer.compress(bytes(1 << 20)) for _ in range(513)), packer.flush()])
    )
    assert "past a limit" in refusal("inspect", manifest.parent)


@pytest.mark.parametrize(
    "fields",
    [{"world_size": 2**20 + 1}, {"catalog": {"nonce": 0, "size": 2**40, "crc32c": 0}}, {"name": "n" * 201}],
)
def test_a_manifest_past_a_limit(manifest, refusal, fields):
    change(manifest, **fields)
    assert "past a limit" in refusal("inspect", manifest.parent)


def test_a_manifest_that_is_too_deep_or_too_large(manifest, refusal):
    rewrite(manifest, manifest.read_bytes()[:-SEAL] + b', "deep": ' + b"[" * 100_000 + b"]" * 100_000)
    assert "maximum parsing depth" in refusal("inspect", manifest.parent)
    with manifest.open("r+b") as file:
        file.truncate(8 << 30)
    assert "should have at most 4194304" in refusal("inspect", manifest.parent)


@pytest.mark.parametrize(
    ("header", "length"),
    [(b"{}", 7 << 30), (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", None)],
    ids=["long", "deep"],
)
def test_a_safetensors_header_past_a_limit(tmp_path, refusal, header, length):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", length or len(header)) + header)
        file.truncate(8 << 30)
    assert "header" in refusal("save", tmp_path / "model.safetensors", tmp_path / "root", "--step", 1)
    assert not list(tmp_path.glob("root/*"))


def test_a_config_file_past_the_limit(tmp_path, refusal):
    with (tmp_path / "config").open("wb") as file:
        file.truncate(8 << 30)
    said = refusal("ls", "s3://s3ckpt/run", env={"AWS_CONFIG_FILE": tmp_path / "config"}, status=None)
    assert str(tmp_path / "config") in said
    assert "4 MiB" in said


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


def test_a_save_past_a_limit(tmp_path):
    long_name = s3ckpt.State()
    long_name.add_blob("n" * 4097, b"")
    with s3ckpt.Root(tmp_path) as root:
        for state, options, limit in [
            (long_name, {}, "4096"),
            (s3ckpt.State(), {"name": "n" * 201}, "200"),
            (s3ckpt.State(), {"metadata": {"a": "x" * (64 << 10)}}, "64 KiB"),
            (s3ckpt.State(), {"metadata": nested(33)}, "32 deep"),
        ]:
            with pytest.raises(s3ckpt.InvalidError, match=limit):
                root.save(1, state, **options)
        state = s3ckpt.State()
        state.add_value("a", 1)
        root.save(1, state, name="n" * 200, metadata=nested(32)).wait()
