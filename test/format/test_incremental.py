"""What incremental saves store, as the library and the independent reader see it."""

import contextlib
import threading

import numpy as np
import pytest
import reader
import s3ckpt
from goldens import golden_and_fresh
from increments import DRIFTING, RANKS, STEPS, assert_holds, launch, save, state_of, tensors
from specimens import noise
from weights import weights

root = golden_and_fresh("incremental-1", save)
MIB = 1 << 20


def needs(root):
    with s3ckpt.Root(root) as opened:
        return {item.step: [int(name.removesuffix("steps")) for name in item.needs] for item in opened.list()}


def random_bytes(seed, size):
    return "u8", np.frombuffer(noise(seed, size), "u1")


def model(size=3 * MIB):
    """These bf16 weights repeat, but not from one chunk to the next."""
    return np.resize(weights("bf16"), size // 2)


def nudge(elements, share, seed):
    elements[np.random.default_rng(seed).random(len(elements)) < share] += 1
    return {"w": ("bf16", elements.copy())}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_step_restores_on_any_sharding(root, ranks):
    for step in STEPS:
        assert_holds(root, step, ranks=ranks)


def test_the_independent_reader_gets_the_same(root):
    for step in STEPS:
        checkpoint = reader.Checkpoint(root / f"{step}steps")
        for name, (_, whole) in tensors(step).items():
            assert checkpoint.read(name)[1] == whole.tobytes(), (step, name)
        assert "incremental" in checkpoint.manifest["requires"]
        assert checkpoint.seen["differences"] == RANKS * ((step - 1) * len(DRIFTING) + (step > 1))
    assert needs(root) == {1: [], 2: [1], 3: [1, 2], 4: [1, 2, 3]}


def test_a_new_launch_uploads_no_unchanged_chunk(root):
    with launch(root, RANKS) as save_step:
        assert [report.stored_bytes for report in save_step(5, tensors(4))] == [0, 0]
    assert_holds(root, 5, tensors(4))


def test_a_launch_builds_on_the_step_that_it_restored(tmp_path):
    held = {step: {"w": random_bytes(str(step), 5000)} for step in (1, 2)}
    with launch(tmp_path) as save_step:
        for step in held:
            save_step(step, held[step])
    with launch(tmp_path) as save_step:
        save_step.roots[0].restore(1, lambda *_: None, rewind=True)
        assert save_step(2, held[1])[0].stored_bytes == 0
    assert_holds(tmp_path, 2, held[1])


def test_after_resharding_moved_boxes_are_uploaded_again(root):
    with launch(root, 3) as save_step:
        first, second = (
            sum(report.stored_bytes for report in save_step(step, tensors(4))) for step in (5, 6)
        )
    assert (first > 50_000, second) == (True, 0)
    assert_holds(root, 6, tensors(4))


def test_bytes_with_the_same_crc32c_are_not_taken_for_unchanged(tmp_path):
    _, before = random_bytes("crc", 4096)
    after = before.copy()
    after[100:105] ^= np.frombuffer((0x105EC76F1).to_bytes(5, "little"), "u1")  # This is the polynomial.
    assert reader.google_crc32c.value(before.tobytes()) == reader.google_crc32c.value(after.tobytes())
    with launch(tmp_path) as save_step:
        save_step(1, {"w": ("u8", before)})
        save_step(2, {"w": ("u8", after)})
    assert_holds(tmp_path, 2, {"w": ("u8", after)})


@pytest.mark.parametrize("budget", [8 * MIB, 64 * MIB])
def test_chunks_stay_put_when_an_earlier_entry_changes_size(tmp_path, budget):
    frozen = random_bytes("frozen", 9 * MIB + 5)
    with launch(tmp_path, memory_budget=budget) as save_step:
        save_step(1, {"a": random_bytes("a", 1000), "b": frozen})
        held = {"a": random_bytes("b", 300_000), "b": frozen}
        assert save_step(2, held)[0].stored_bytes == 300_000
    assert_holds(tmp_path, 2, held)


def test_named_and_upload_only_saves_stand_alone_and_are_no_bases(tmp_path):
    held = {"w": random_bytes("w", 5000)}
    with launch(tmp_path) as save_step:
        (opened,) = save_step.roots
        save_step(1, held)
        assert save_step(2, held, name="final")[0].stored_bytes == 5000
        receipt = save_step(2, held, upload_only=True)[0].receipt
        opened.save(2, s3ckpt.State(), receipts=[receipt]).wait()
        save_step(3, held)
    assert [reader.Checkpoint(tmp_path / name).manifest["requires"] for name in ("final", "2steps")] == [
        [],
        [],
    ]
    assert needs(tmp_path)[3] == [1]


def test_a_plain_checkpoint_is_no_base(tmp_path):
    save(tmp_path, [1], incremental=False)
    save(tmp_path, [2])
    assert needs(tmp_path) == {1: [], 2: []}


@pytest.mark.parametrize("blocking", [False, True])
def test_sparse_changes_are_stored_as_differences(tmp_path, blocking):
    elements = model()
    with launch(tmp_path) as save_step:
        held = [nudge(elements, 0.01, step) for step in range(3)]
        sizes = [save_step(step, each, blocking=blocking)[0].stored_bytes for step, each in enumerate(held)]
    assert max(sizes[1:]) < 0.01 * elements.nbytes
    for step, each in enumerate(held):
        assert_holds(tmp_path, step, each, ranks=5)


def test_saves_that_overlap_build_on_each_other(tmp_path):
    elements = model()
    held = [nudge(elements, 0.01, step) for step in range(4)]
    with s3ckpt.Root(tmp_path, incremental=True) as opened:
        jobs = [opened.save(step, state_of(each)) for step, each in enumerate(held)]
        assert all(job.wait().stored_bytes < 0.01 * elements.nbytes for job in jobs[1:])
    assert_holds(tmp_path, 3, held[3])


def test_only_what_fits_in_the_budget_beside_staging_gets_differences(tmp_path):
    elements = model(8 * MIB)
    with launch(tmp_path, memory_budget=11 * MIB, compression="off") as save_step:
        save_step(1, nudge(elements, 0.01, 1))
        held = nudge(elements, 0.01, 2)
        assert save_step(2, held)[0].stored_bytes // MIB == 5
        with save_step.roots[0].open(2) as checkpoint:
            checkpoint.verify()
    assert_holds(tmp_path, 2, held)


def test_differences_come_back_once_dense_changes_end(tmp_path):
    elements = model(MIB)
    with launch(tmp_path, compression="off") as save_step:
        shares = [1, 1, 0.01, 0.01]
        sizes = [
            save_step(step, nudge(elements, share, step))[0].stored_bytes for step, share in enumerate(shares)
        ]
    assert sizes[:3] == [MIB] * 3 and sizes[3] < MIB / 100


def test_a_difference_is_never_made_from_a_save_that_failed(tmp_path):
    elements = model(MIB)
    with launch(tmp_path) as save_step:
        save_step(1, nudge(elements, 0.01, 1))
        half = state_of(nudge(elements, 0.01, 2))
        half.add_tensor("half", elements.ctypes.data, "u8", [2], extent=[1], owner=elements)
        with pytest.raises(s3ckpt.MismatchError):
            save_step.roots[0].save(2, half).wait()
        held = nudge(elements, 0.01, 3)
        save_step(3, held)
    assert_holds(tmp_path, 3, held)
    assert not list(tmp_path.glob("*/hold-*"))


def test_a_stray_write_during_a_blocking_save_damages_no_step(tmp_path):
    elements, stop = model(8 * MIB), threading.Event()
    live, some = {"w": ("bf16", elements)}, elements[::251]

    def scribble():
        while not stop.is_set():
            np.add(some, 1, out=some)

    with launch(tmp_path) as save_step:
        thread = threading.Thread(target=scribble)
        thread.start()
        try:
            for step in range(8):
                save_step(step, live, blocking=True)
        finally:
            stop.set()
            thread.join()
        save_step(8, live, blocking=True)
        assert_holds(tmp_path, 8, live)
        for step in range(8):
            with save_step.roots[0].open(step) as checkpoint:
                checkpoint.verify()


def test_a_restore_fetches_at_most_half_as_much_again(tmp_path):
    elements = model(MIB)

    def add(_, state):
        state.add_tensor("w", elements.ctypes.data, "bf16", elements.shape, owner=None)

    with launch(tmp_path, longest_chain=64) as save_step:
        fetched = []
        for step in range(10):
            held = nudge(elements, 0.2, step)
            save_step(step, held)
            with s3ckpt.Root(tmp_path) as opened:
                fetched.append(opened.restore(step, add).stored_bytes)
    assert 1.2 * fetched[0] < max(fetched) <= 1.5 * fetched[0]


@pytest.mark.parametrize(
    ("share", "longest", "expected"),
    [(0.01, None, "WddddW"), (0.2, None, "WdWdWd"), (0.3, None, "WdWdWd"), (0.2, 16, "WddddW")],
)
def test_a_short_chain_piles_up_few_changes(tmp_path, share, longest, expected):
    elements = model(MIB)
    with launch(tmp_path, longest_chain=longest) as save_step:
        stored = [save_step(step, nudge(elements, share, step))[0].stored_bytes for step in range(6)]
    assert "".join("W" if size > MIB / 2 else "d" for size in stored) == expected


def subtly_wrong(difference, before, after):
    """Flips a bit that changes the result but no exponent, so that later differences still apply."""
    for bit in range(32, 8 * len(difference)):
        flipped = bytearray(difference)
        flipped[bit // 8] ^= 1 << bit % 8
        with contextlib.suppress(AssertionError, IndexError, RuntimeError, ValueError):
            result = np.frombuffer(reader.apply_difference(bytes(flipped), before.tobytes()), "<u2")
            if 0 < (result ^ after).max() < 0x80:
                return flipped
    raise AssertionError("no bit will do")


@pytest.mark.parametrize("action", ["read", "verify"])
@pytest.mark.parametrize("harm", ["malformed", "wrong result"])
@pytest.mark.parametrize("step", range(5))
def test_damage_is_blamed_on_the_layer_that_has_it(tmp_path, step, harm, action):
    """Step 0 has the whole chunk, and each later one a difference."""
    elements = model(16_000)
    held = [nudge(elements, 0.005, each) for each in range(5)]
    with launch(tmp_path, longest_chain=5) as save_step:
        for each in range(5):
            save_step(each, held[each])
    assert needs(tmp_path)[4] == [0, 1, 2, 3]
    (data,) = tmp_path.glob(f"{step}steps/*/data/*")
    stored = bytearray(data.read_bytes())
    if harm == "malformed":
        stored[0] = 3  # No element has this width.
    elif step:
        stored = subtly_wrong(stored, held[step - 1]["w"][1], held[step]["w"][1])
    else:
        stored[100] ^= 1
    data.write_bytes(stored)
    with (
        s3ckpt.Root(tmp_path) as opened,
        opened.open(4) as checkpoint,
        pytest.raises(s3ckpt.DamagedError) as caught,
    ):
        checkpoint.verify() if action == "verify" else checkpoint.read(state_of(held[4]))
    assert caught.value.key == str(data.relative_to(tmp_path))
    assert {flag.parent.name for flag in tmp_path.glob("*/damaged-*")} == {f"{step}steps", "4steps"}


@pytest.mark.parametrize("longest", [2, 5, 16, None])
def test_a_chain_is_bounded_and_then_begins_anew(tmp_path, longest):
    elements, limit = model(64_000), longest or 5
    with launch(tmp_path, longest_chain=longest) as save_step:
        for step in range(2 * limit + 1):
            held = nudge(elements, 0.002, step)
            save_step(step, held)
    assert needs(tmp_path) == {step: list(range(step - step % limit, step)) for step in range(2 * limit + 1)}
    assert_holds(tmp_path, 2 * limit, held)


def test_a_frozen_model_outlasts_the_chains_that_build_on_it(tmp_path):
    frozen = random_bytes("frozen", 100_000)
    with launch(tmp_path, longest_chain=3) as save_step:
        for step in range(12):
            held = {"frozen": frozen, **{str(k): random_bytes(f"{k} {(step + k) // 2}", 100) for k in (0, 1)}}
            assert save_step(step, held)[0].stored_bytes <= (200 if step else 100_200)
    assert max(map(len, needs(tmp_path).values())) == 2
    assert_holds(tmp_path, 11, held)


def test_rows_that_change_in_turn_do_not_keep_every_save(tmp_path):
    rows = {str(row): random_bytes(str(row), 1000) for row in range(12)}
    with launch(tmp_path, keep=1, longest_chain=64) as save_step:
        for step in range(20):
            rows |= {str((3 * step + k) % 12): random_bytes(f"{step} {k}", 1000) for k in range(4)}
            save_step(step, rows)
            assert sum(item.stored_bytes for item in save_step.roots[0].list()) < 2.4 * 12_000
    assert_holds(tmp_path, 19, rows)


@pytest.mark.parametrize("longest", [-1, 1, 65])
def test_a_chain_length_out_of_range_is_refused(tmp_path, longest):
    with pytest.raises(s3ckpt.InvalidError, match="from 2 to 64"):
        s3ckpt.Root(tmp_path, longest_chain=longest)


def test_the_longest_chain_restores(tmp_path):
    elements = model(200_000)
    with launch(tmp_path, longest_chain=64) as save_step:
        for step in range(64):
            held = nudge(elements, 0.001, step)
            save_step(step, held)
    assert len(needs(tmp_path)[63]) == 63
    assert_holds(tmp_path, 63, held)


@pytest.mark.parametrize("incremental_rank", [0, 1])
def test_ranks_that_disagree_on_the_option_still_commit(tmp_path, incremental_rank):
    options = {"world_size": 2, "run_id": s3ckpt.new_run_id(), "timeout": 1}
    with (
        s3ckpt.Root(tmp_path, rank=0, incremental=incremental_rank == 0, **options) as first,
        s3ckpt.Root(tmp_path, rank=1, incremental=incremental_rank == 1, **options) as second,
    ):
        for step in (1, 2):
            jobs = [
                each.save(step, state_of(tensors(step), rank, 2)) for rank, each in enumerate([first, second])
            ]
            warnings = [warning for job in jobs for warning in job.wait().warnings]
    assert any("same incremental option" in warning for warning in warnings) == (incremental_rank == 1)
    assert_holds(tmp_path, 2)
