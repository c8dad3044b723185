"""The arithmetic that places a rank's memory in the whole tensor, against PyTorch's own cutting."""

import itertools

import pytest
import torch
from s3ckpt.torch.fsdp1 import FlatSlice
from s3ckpt.torch.pieces import Cut, held_indices
from s3ckpt.torch.saved import renamer


def chunk(indices, parts, part):
    chunks = indices.chunk(parts)
    return chunks[part] if part < len(chunks) else indices[:0]


def held(length, *cuts):
    return [index for run in held_indices(length, list(cuts)) for index in run]


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product((1, 2, 3, 4), (2, 3, 4))))
def test_two_cuts_of_one_dimension(outer, inner):
    for length, i, j in itertools.product(range(27), range(outer), range(inner)):
        indices = torch.arange(length)
        in_order = chunk(chunk(indices, outer, i), inner, j)
        assert held(length, Cut(outer, i, 1), Cut(inner, j, 1)) == in_order.tolist()
        as_fsdp2_does = chunk(chunk(indices, inner, j), outer, i)
        assert held(length, Cut(outer, i, inner), Cut(inner, j, 1)) == as_fsdp2_does.tolist()
        strided = torch.cat([chunk(chunk(indices, inner, k), outer, i) for k in range(inner)])
        assert held(length, Cut(outer, i, inner)) == strided.tolist()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_every_range_of_a_flattened_tensor_becomes_boxes_that_hold_it(order):
    whole = torch.arange(24).view(2, 3, 4)
    flat = whole.permute(order).flatten()
    for first, stop in itertools.combinations_with_replacement(range(25), 2):
        padded = torch.cat([torch.tensor([-1]), flat[first:stop]])
        boxes = FlatSlice((2, 3, 4), order, first, stop - first, 1, len(padded)).cut(padded, "w").boxes
        assert len(boxes) <= 5
        assert sorted(x for box in boxes for x in box.tensor.flatten().tolist()) == sorted(
            flat[first:stop].tolist()
        )
        for tensor, offset in boxes:
            assert torch.equal(
                tensor, whole[tuple(slice(o, o + n) for o, n in zip(offset, tensor.shape, strict=True))]
            )


def test_a_rename_takes_the_longest_match_that_ends_at_a_boundary():
    rename = renamer({"net": "model", "net/fc": "model/head", "net/fc.bias": "model/shift"})
    names = ["net/fc.weight", "net/fc.bias", "net/fc2.weight", "network"]
    assert list(map(rename, names)) == ["model/head.weight", "model/shift", "model/fc2.weight", "network"]
