"""Makes what was saved anew, where the live state has nothing to fill in place."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import values
from ..paths import Coded, Key, Path, join, order, split
from . import containers, making, subclasses
from .pieces import Box, frame_of, is_dtensor, pieces_of, whole
from .reader import Reader
from .saved import Node, Saved
from .tensors import torch_dtype

CANNOT_CUT = (
    "is a tensor subclass whose layout cannot be cut at today's shard boundaries. Restore it with the world "
    "size and sharding that saved it"
)


def create(reader: Reader, node: Node, path: Path) -> Any:
    """What was saved at the node. Its tensors are filled by the read."""
    if reader.is_value(node):
        return reader.value(node)
    if node.subclass:
        return _subclass(reader, node, path)
    if node.is_tensor:
        return _tensor(reader, node, path)
    keys = own_keys(reader, node)
    items = {
        key: create(reader, node.children[key], (*path, key))
        for key in in_saved_order(reader, node, sorted(keys, key=order))
        if reader.has(node.children[key], (*path, key))
    }
    return container(reader, node, path, items)


def peek(saved: Saved, nodes: Sequence[Node]) -> list[Any]:
    """Reads nodes at once into host memory, for a plan that depends on what they hold."""
    reader = Reader(saved, torch.device("cpu"))
    found = [create(reader, node, node.origin) for node in nodes]
    reader.fetch()
    return found


def own_keys(reader: Reader, node: Node) -> list[Key]:
    """The children that this rank saved, or all of them if that is not known or not wanted."""
    outlines, children = reader.saved.outlines, reader.children(node)
    if reader.meshes is None or not outlines.is_mine(node.name):
        return list(children)
    return [key for key, child in children.items() if outlines.is_mine(child.name)]


def in_saved_order(reader: Reader, node: Node, keys: Sequence[Key]) -> list[Key]:
    """The keys in the order that the saved dict had, with any others after them."""
    if reader.is_value(node):
        saved: Sequence[Key] = list(reader.children(node))
    else:
        saved = split(reader.saved.note(node).get("keys", ""))
    position = {key: index for index, key in enumerate(saved)}
    return sorted(keys, key=lambda key: position.get(key, len(position)))


def real_key(reader: Reader, key: Key, path: Path) -> Any:
    """The dict key that a part of an entry's name stands for."""
    if not isinstance(key, Coded):
        return key
    return values.decode(key.text.encode(), f"a key of {join(path)}", allow_pickle=reader.saved.allow_pickle)


def container(reader: Reader, node: Node, path: Path, items: dict[Key, Any], live: Any = None) -> Any:
    """The items in a container of the saved type. Where that cannot be made, it is of the live one's."""
    kind, note, allow_pickle = reader.kind(node), reader.saved.note(node), reader.saved.allow_pickle
    contents = {real_key(reader, key, path): item for key, item in items.items()}
    example = live if containers.kind_of(live) == kind else {"list": [], "tuple": ()}.get(str(kind), {})
    if reader.is_value(node):
        example = reader.value(node)
    elif "empty" in note:
        stored = values.decode(note["empty"].encode(), node.name)
        example = example if type(stored) is dict else stored
    made = containers.filled(example, contents)
    if "class" not in note or values.class_name(type(made)) == note["class"]:
        return made
    if (exact := containers.of_class(note["class"], made, allow_pickle, live)) is not None:
        getattr(exact, "__dict__", {}).update(containers.attributes_in(note, node.name))
        return exact
    reader.warnings[f"was a {note['class']}, which takes allow_pickle=True to make again"].append(node.name)
    return made


def _spread(reader: Reader, node: Node, shape: Sequence[int]) -> making.Spread | None:
    if reader.meshes is None:
        return None
    note = reader.saved.note(node)
    spread = making.spread_for(note, shape, reader.place.like, reader.meshes)
    if spread is None and note.get("placements") and reader.place.like is None:
        reader.warnings["was a DTensor, and is a plain tensor since the state has no such mesh"].append(
            node.name
        )
    return spread


def _device(reader: Reader, spread: making.Spread | None, shape: Sequence[int]) -> Any:
    like = reader.place.like
    if like is not None and (spread or (shape and tuple(like.shape) == tuple(shape))):
        return like.device
    return spread.mesh.device_type if spread else reader.place.device


def twin_key(reader: Reader, node: Node) -> str | None:
    """It is equal for saved tensors that were the same memory."""
    place = reader.saved.note(node).get("memory")
    return repr([place, node.entry.shape, node.entry.dtype]) if place and node.entry else None


def _tensor(reader: Reader, node: Node, path: Path) -> torch.Tensor:
    assert node.entry is not None
    entry, note, key = node.entry, reader.saved.note(node), twin_key(reader, node)
    if key and reader.place.linked and key in reader.twins:
        reader.use(node)
        return reader.twins[key]
    dtype, shape = torch_dtype(entry.dtype, entry.name), reader.saved.shape(entry)
    spread = _spread(reader, node, shape)
    device = _device(reader, spread, shape)
    if spread:
        like = reader.place.like
        if is_dtensor(like) and (like.shape, like.placements) == (shape, spread.placements):
            local = making.empty({}, like._local_tensor.shape, dtype, device, like._local_tensor)
        else:
            local = spread.empty(shape, dtype, device)
        tensor = spread.wrap(local, shape)
        reader.fill(pieces_of(tensor, entry.name), node, path)
    else:
        if reader.place.like is not None and reader.saved.layout(entry):
            reader.problems.append(f"{entry.name} was saved per rank, and is sharded differently now")
        tensor = making.empty(note, entry.shape, dtype, device, reader.place.like)
        reader.read(entry, Box(tensor, (0,) * tensor.ndim))
    if "class" in note:
        reader.warnings[f"was a {note['class']}, and is a plain tensor now"].append(entry.name)
    tensor = making.finished(tensor, note) if reader.meshes is not None else tensor
    if key and reader.place.linked:
        reader.twins[key] = tensor
    return tensor


def saved_leaves(node: Node) -> dict[Path, Node]:
    """The nodes of a saved subclass's leaves, by their path in its recipe."""
    assert node.subclass is not None
    return {
        leaf: (node if node.entry else node.find(leaf)) or Node(leaf)
        for leaf in subclasses.leaf_paths(node.subclass)
    }


def shards_disagree(node: Node) -> bool:
    """Whether a leaf that all shards should share, such as a scale for the whole tensor, differed."""
    assert node.subclass is not None
    leaves = (node.find(tuple(path)) for path in node.subclass.get("constants", ()))
    return any(leaf and leaf.entry and leaf.entry.differs for leaf in leaves)


def _subclass(reader: Reader, node: Node, path: Path) -> Any:
    assert node.subclass is not None
    fields, nodes = node.subclass, saved_leaves(node)
    reader.use(node)
    if node.entry and reader.meshes is None:
        return _tensor(reader, node, path)  # Whoever reads it whole needs no wrapper.
    if not all(leaf.is_tensor for leaf in nodes.values()):
        reader.problems.append(f"{node.name} lacks some of its inner tensors")
        return None
    recipe = subclasses.Recipe.load(fields, node.name, reader.saved.allow_pickle)
    layout = fields.get("layout")
    shape = tuple(layout[0]) if layout else recipe.shape
    spread = _spread(reader, node, shape)
    built = build_part(reader, node, path, recipe, spread, shape)
    if built is None:
        reader.problems.append(f"{node.name} {CANNOT_CUT}")
        return None
    built = spread.wrap(built, shape) if spread else built
    return making.finished(built, reader.saved.note(node)) if reader.meshes is not None else built


def build_part(
    reader: Reader,
    node: Node,
    path: Path,
    recipe: subclasses.Recipe,
    spread: making.Spread | None,
    shape: tuple[int, ...],
) -> torch.Tensor | None:
    """This rank's part of a saved subclass, or None if it cannot be cut out."""
    assert node.subclass is not None
    device = _device(reader, spread, shape)
    hollow = spread.wrap(spread.empty(shape, torch.float32, "meta"), shape) if spread else None
    frame = whole(subclasses.on_meta(shape, torch.float32)) if hollow is None else frame_of(hollow, node.name)
    if "layout" in node.subclass:
        fits = not spread or node.subclass["layout"] == frame.layout()
        return build_region(reader, node, recipe, ((0,) * len(shape), recipe.shape), device) if fits else None
    if spread and not frame.boxes:
        return spread.empty(
            shape, reader.place.like.dtype if reader.place.like is not None else torch.float32, device
        )
    same_shards = reader.saved.rank is not None and node.subclass.get("sharding") == subclasses.sharding_of(
        hollow
    )
    if len(frame.boxes) != 1 or (shards_disagree(node) and not same_shards):
        return None
    return build_region(
        reader, node, recipe, (frame.boxes[0].offset, tuple(frame.boxes[0].tensor.shape)), device
    )


def build_region(
    reader: Reader, node: Node, recipe: subclasses.Recipe, region: subclasses.Region, device: Any
) -> torch.Tensor | None:
    """A box of a saved subclass, as a subclass of its own, or None if its layout does not allow that."""
    entries = {path: leaf.entry for path, leaf in saved_leaves(node).items() if leaf.entry}
    hollow = {path: subclasses.on_meta(e.shape, torch_dtype(e.dtype, e.name)) for path, e in entries.items()}
    regions: dict[Path, subclasses.Region] | None
    if region[1] == recipe.shape:
        regions = {path: ((0,) * leaf.ndim, tuple(leaf.shape)) for path, leaf in hollow.items()}
    elif node.entry:
        regions = {
            path: ((0,) * len(e.shape), e.shape) if e.per_rank else region for path, e in entries.items()
        }
    else:
        regions = subclasses.cut(recipe, hollow, region)
    if regions is None:
        return None
    leaves = {}
    for path, (offset, extent) in regions.items():
        note = reader.saved.outlines.note(entries[path].name) if extent == entries[path].shape else {}
        leaves[path] = making.empty(note, extent, hollow[path].dtype, device)
        reader.read(entries[path], Box(leaves[path], offset))
    return recipe.resized(recipe.shape, region[1]).build(leaves)
