"""A writer lists the features that it uses, and a reader takes what it does not know for a newer format."""

import json

import pytest
import s3ckpt
import zstandard
from tampering import change, edit_index, read_catalog, replace_catalog, uints

DATA = b"data"
FORM = b"w\0" + uints(0, 0x801, 1, len(DATA))
CHUNK = uints(0, 0, 0, len(DATA), len(DATA))


def state_of(data, *features):
    state = s3ckpt.State()
    state.add_blob("w", data)
    for feature in features:
        state.require(feature)
    return state


def manifest_of(root, step):
    return next(root.glob(f"{step}steps/manifest-*"))


def required(root, step):
    return json.loads(manifest_of(root, step).read_bytes())["requires"]


@pytest.mark.parametrize("upload_only", [False, True])
def test_a_feature_is_listed_if_any_rank_uses_it(tmp_path, upload_only):
    run_id = s3ckpt.new_run_id()
    roots = [s3ckpt.Root(tmp_path, rank=rank, world_size=2, run_id=run_id) for rank in range(2)]
    for step, features in enumerate([["python-trees"], []]):
        states = [state_of(DATA), state_of(DATA, *features)]
        jobs = [
            root.save(step, state, upload_only=upload_only) for root, state in zip(roots, states, strict=True)
        ]
        receipts = [job.wait().receipt for job in jobs]
        if upload_only:
            roots[0].save(step, s3ckpt.State(), receipts=receipts).wait()
        assert required(tmp_path, step) == features
        with roots[0].open(step) as checkpoint:
            assert checkpoint.read_bytes(checkpoint.entries()) == {"w": DATA}
    for root in roots:
        root.close()


def test_a_state_cannot_require_an_unknown_feature(tmp_path):
    with s3ckpt.Root(tmp_path) as root, pytest.raises(s3ckpt.InvalidError, match='"telepathy"'):
        root.save(1, state_of(DATA, "telepathy"))


def fall_back(root):
    return root.restore(None, lambda _, state: state.add_blob("w", bytearray(4)), fallback=True)


def replaced(old, new):
    def edit(content):
        assert content.count(old) == 1
        return content.replace(old, new)

    return edit


def in_catalog(old, new):
    edit = replaced(old, new)
    return lambda manifest: replace_catalog(manifest, zstandard.compress(edit(read_catalog(manifest))))


def in_index(old, new):
    return lambda manifest: edit_index(manifest, replaced(old, new))


NEW_FORMS = {
    "kind": b"w\0" + uints(9, 0x801, 1, 4),
    "dtype": b"w\0" + uints(3, 0x8FE, 1, 4),
    "dimensions": b"w\0" + uints(3, 0x801, 9, 4, *[1] * 8),
}
NOVELTIES = {
    "manifest feature": lambda manifest: change(manifest, requires=["python-trees", "telepathy"]),
    **{f"catalog {word}": in_catalog(FORM, form) for word, form in NEW_FORMS.items()},
    "catalog flag": in_catalog(FORM + uints(0), FORM + uints(64)),
    **{f"index {word}": in_index(FORM, form) for word, form in NEW_FORMS.items()},
    "index flag": in_index(FORM + uints(2), FORM + uints(66)),
    "index codec": in_index(CHUNK, uints(99) + CHUNK[1:]),
    "index feature": lambda manifest: edit_index(manifest, bytes, b"telepathy\0"),
}


@pytest.fixture
def root(tmp_path):
    with s3ckpt.Root(tmp_path, compression="off") as opened:
        for step in (1, 2):
            opened.save(step, state_of(DATA)).wait()
        yield opened


@pytest.mark.parametrize("novelty", NOVELTIES)
def test_what_is_unknown_asks_for_an_upgrade_and_is_never_fallen_back_from(tmp_path, root, cli, novelty):
    NOVELTIES[novelty](manifest_of(tmp_path, 2))
    with pytest.raises(s3ckpt.TooNewError, match=f"{novelty.split()[1]}.*upgrade s3ckpt"):
        fall_back(root)
    said = cli("verify", tmp_path, status=1).stderr
    assert "upgrade s3ckpt" in said
    assert "damaged" not in said


def test_a_record_that_contradicts_itself_is_still_damage(tmp_path, root):
    in_index(CHUNK, uints(0, 0, 0, 3, 4))(manifest_of(tmp_path, 2))
    assert fall_back(root).step == 1


@pytest.mark.parametrize("novelty", [novelty for novelty in NOVELTIES if not novelty.startswith("index")])
def test_the_pruner_leaves_a_newer_checkpoint_alone(tmp_path, root, novelty):
    NOVELTIES[novelty](manifest_of(tmp_path, 2))
    before = sorted((tmp_path / "2steps").rglob("*"))
    root.save(3, state_of(DATA)).wait()
    root.prune(s3ckpt.Policy(keep=1, grace_seconds=-1))
    assert not list(tmp_path.glob("1steps/manifest-*"))
    assert sorted((tmp_path / "2steps").rglob("*")) == before
