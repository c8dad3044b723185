"""The promise, on generated states: a restore gives each rank what it saved, or says why not.

A state is drawn as a description, from which each rank builds its own. Tensors and arrays are views of a
few numbered cells, so that they alias each other. The fresh state is the saved one with some parts changed.
"""

import collections
import concurrent.futures
import itertools
import multiprocessing
import os

import numpy
import pytest
import s3ckpt
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from launching import launch
from s3ckpt.torch import Checkpointer
from torch import nn
from training import Holder, assert_same, logged_warnings

FULL = os.environ.get("S3CKPT_TEST_FULL") == "1"
VIEWS = [slice(0, 2), slice(1, 3), slice(0, 4, 2), slice(1, 4, 2), slice(0, 4)]
CONTAINERS = {"dict": dict, "ordered": collections.OrderedDict}

cells = st.integers(0, 3)
keys = st.sampled_from(["a", "b", "c", 0, 1, (0, 1), 0.5])
tensors = st.tuples(st.sampled_from(["tensor", "tensor", "array"]), cells, st.integers(0, len(VIEWS) - 1))
modules = st.tuples(st.just("module"), st.lists(cells, min_size=1, max_size=2))
data = st.tuples(st.just("data"), st.sampled_from([None, 1, "text", [1.5], [], {}, {"a": 2}]))


def branches(children):
    return st.one_of(
        st.tuples(st.sampled_from(list(CONTAINERS)), st.dictionaries(keys, children, max_size=3)),
        st.tuples(st.sampled_from(["list", "tuple"]), st.lists(children, max_size=3)),
        st.tuples(st.just("by rank"), st.lists(children, min_size=2, max_size=2)),
    )


bare = st.recursive(tensors | data, branches, max_leaves=4)
trees = st.recursive(
    tensors | tensors | data | modules | st.tuples(st.just("object"), bare), branches, max_leaves=6
)


@st.composite
def changed(draw, tree):
    """Mostly the same tree, with tensors in other cells, items dropped or added, and parts replaced."""
    kind, content, *rest = tree
    roll = draw(st.integers(0, 15))
    if roll >= 14:
        return draw(st.just(("data", None)) if roll == 14 else bare)
    if kind in ("tensor", "array"):
        return kind, draw(cells) if roll > 6 else content, *rest
    if kind == "module":
        return kind, [draw(cells) if roll > 9 else cell for cell in content]
    if kind == "object":
        return kind, draw(changed(content))
    if kind in CONTAINERS:
        items = [(key, draw(changed(item))) for key, item in content.items()]
        items += [(draw(keys), draw(bare))] * (roll == 13)
        return kind, dict(items[:-1] if roll in (10, 11, 12) else items[::-1] if roll > 6 else items)
    if kind == "data":
        return draw(data) if roll > 9 else tree
    items = [draw(changed(item)) for item in content]
    return kind, items[:-1] if kind != "by rank" and roll > 9 else items


@st.composite
def cases(draw):
    saved = draw(st.dictionaries(st.sampled_from("xyz"), trees, min_size=1))
    return saved, {key: draw(changed(tree)) for key, tree in saved.items()}, draw(st.integers(0, 3)) < 3


def build(description, rank, start):
    # The odd cells differ by rank.
    memory = [torch.arange(4.0) + start + 10 * cell + 100 * rank * (cell % 2) for cell in range(4)]

    # Empty lists, and empty dicts, are one object, as after `[[]] * 2`.
    hollow = {list: [], dict: {}}

    def make(kind, content, *rest):
        if kind == "tensor":
            return memory[content][VIEWS[rest[0]]]
        if kind == "array":
            return make("tensor", content, *rest).numpy()
        if kind == "module":
            return nn.ParameterDict({f"w{i}": nn.Parameter(memory[cell]) for i, cell in enumerate(content)})
        if kind == "object":
            return Holder(make(*content))
        if kind == "by rank":
            return make(*content[rank])
        if kind in CONTAINERS:
            return CONTAINERS[kind]((key, make(*item)) for key, item in content.items())
        if kind == "data" and content in ([], {}):
            return hollow[type(content)]
        if kind == "data":
            return type(content)(content) if isinstance(content, list | dict) else content
        return {"list": list, "tuple": tuple}[kind](make(*item) for item in content)

    return {key: make(*tree) for key, tree in description.items()}


def contents(value):
    """A copy of all that a state holds, with each object as its state dict."""
    if hasattr(value, "state_dict"):
        return contents(value.state_dict())
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(contents, value))
    if isinstance(value, numpy.ndarray):
        return "array", value.tolist()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def check(rank, checkpoints, step, case):
    saved_tree, fresh_tree, strict = case
    saved = build(saved_tree, rank, 1000)
    checkpoints.save(step, saved | {"step": step}, blocking=True)  # A save of nothing would be refused.
    checkpoints.restore(same := build(saved_tree, rank, 2000), step)
    fresh = build(fresh_tree, rank, 2000)
    before, refusal = contents(fresh), None
    with logged_warnings() as warnings:
        try:
            checkpoints.restore(fresh, step, strict=strict)
        except s3ckpt.MismatchError as error:
            refusal = error
    assert_same(contents(same), contents(saved))
    if refusal is not None:
        assert not refusal.partly_written, refusal
        assert_same(contents(fresh), before)
        return "refused"
    for key in saved:
        if strict or not any(f" {key}" in warning for warning in warnings):
            assert_same(contents(fresh[key]), contents(saved[key]), key)
    return "restored"


def explore(run, examples):
    """`run` checks one case, and returns the outcome. Most fresh states must restore, and not be refused."""
    outcomes, steps = collections.Counter(), itertools.count()

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases())
    def each(case):
        outcomes[run(next(steps), case)] += 1

    each()
    assert outcomes["restored"] > outcomes["refused"] > 0


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("promise")


def test_on_one_rank(folder):
    with Checkpointer(folder, keep=1) as checkpoints:
        explore(lambda step, case: check(0, checkpoints, step, case), 3000 if FULL else 100)


def serve(rank, folder, pipes):
    with Checkpointer(folder, keep=1, timeout=60) as checkpoints:
        for step, case in iter(pipes[rank].recv, None):
            try:
                pipes[rank].send(check(rank, checkpoints, step, case))
            except Exception as failure:
                pipes[rank].send(AssertionError(f"rank {rank}: {failure!r}"))


def test_on_two_ranks_that_differ(folder):
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(2)), strict=True)

    def run(step, case):
        for pipe in ours:
            pipe.send((step, case))
        outcomes = [pipe.recv() if pipe.poll(120) else AssertionError("a rank hangs") for pipe in ours]
        for outcome in outcomes:
            if isinstance(outcome, AssertionError):
                raise outcome
        assert outcomes[0] == outcomes[1]
        return outcomes[0]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        ranks = pool.submit(launch, 2, serve, folder, theirs)
        try:
            explore(run, 1000 if FULL else 30)
        finally:
            for pipe in ours:
                pipe.send(None)
    ranks.result()
