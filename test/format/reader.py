"""A reader of format 1, written from docs/format.md and docs/codecs.md alone."""

import itertools
import json
import re
from collections import Counter, namedtuple

import google_crc32c
import numpy as np
import zstandard

Form = namedtuple("Form", "kind dtype shape")
Entry = namedtuple("Entry", "form per_rank writers difference")
Writer = namedtuple("Writer", "name head")
SEAL = 27
FEATURES = {"differing-copies", "exponent-codec", "incremental", "python-trees"}
ALIKE, ALL_KEPT, ONE_KEPT = range(3)
TENSOR = 3


class Cursor:
    def __init__(self, data):
        self.data, self.at = bytes(data), 0

    def __bool__(self):
        return self.at < len(self.data)

    def take(self, count):
        self.at += count
        assert self.at <= len(self.data)
        return self.data[self.at - count : self.at]

    def array(self, count):
        return np.frombuffer(self.take(count), np.uint8)

    def uint(self):
        value = 0
        for shift in itertools.count(0, 7):
            (byte,) = self.take(1)
            value |= (byte & 127) << shift
            if byte < 128:
                return value

    def uints(self, count):
        return tuple(self.uint() for _ in range(count))

    def int(self):
        value = self.uint()
        return -(value + 1) // 2 if value % 2 else value // 2

    def string(self):
        return self.take(self.data.index(0, self.at) + 1 - self.at)[:-1]

    def bytes(self):
        return Cursor(self.take(self.uint()))

    def pieces(self, form):
        while self:
            yield self.piece(form)

    def piece(self, form):
        return tuple(self.uints(2) for _ in form.shape), self.bytes()

    def copies(self, form):
        """The pieces that lie with these claims."""
        while self:
            if self.uints(3)[2] >= 2:
                self.uint()
                box, chunks = self.piece(form)
                if chunks:
                    yield box, chunks

    def form(self):
        return Form(self.uint(), self.uint(), self.uints(self.uint()))


def unframe(stored, crc32c):
    assert google_crc32c.value(stored) == crc32c
    return Cursor(zstandard.decompress(stored))


def latest(root, template="{step}steps"):
    pattern = re.escape(template).replace(r"\{step\}", "(0|[1-9][0-9]*)")
    series = [Checkpoint(folder) for folder in root.iterdir() if re.fullmatch(pattern, folder.name)]
    return max(series, key=lambda found: (found.manifest["timeline"], found.manifest["step"]))


class Checkpoint:
    def __init__(self, folder):
        #: The codecs and plane modes met so far, and the index blocks read.
        self.seen = Counter()
        keys = [(path.name.removesuffix(".json").split("-", 3), path) for path in folder.glob("manifest-*")]
        text = max((int(parts[1]), parts[3], path) for parts, path in keys)[2].read_bytes()
        assert text[-SEAL:] == b',\n  "crc32c": "%08x"\n}\n' % google_crc32c.value(text[:-SEAL])
        self.manifest = json.loads(text)
        assert self.manifest["format"] == 1
        assert set(self.manifest["requires"]) <= FEATURES
        self.root, self.folder = folder.parent, folder / self.manifest["save"]
        about = self.manifest["catalog"]
        catalog = unframe((self.folder / f"catalog-{about['nonce']:08x}").read_bytes(), about["crc32c"])

        self.writers = []
        #: For each incremental index that has been read, how the keys of its bases' objects begin.
        self.bases = {}
        for _ in range(catalog.uint()):
            rank, nonce, _index_size, *head = catalog.uints(5)
            catalog.uints(catalog.uint())
            self.writers.append(Writer(f"{rank:05}-{nonce:08x}", tuple(head)))
        layouts = [(catalog.uint(), catalog.bytes().data) for _ in range(catalog.uint())]
        self.entries = {}
        for _ in range(catalog.uint()):
            name, form, (per_rank, _stored, layout) = catalog.string(), catalog.form(), catalog.uints(3)
            boxes, writer, writers = Cursor(layouts[layout][1]), 0, set()
            for _ in range(layouts[layout][0]):
                writer += boxes.int()
                writers.add(writer)
                boxes.uints(0 if per_rank else 2 * len(form.shape))
            self.entries[name.decode()] = Entry(form, bool(per_rank), sorted(writers), ALIKE)
        if catalog:
            self.entries = {
                name: each._replace(difference=catalog.uint()) for name, each in self.entries.items()
            }

    def read(self, name, rank=None):
        """The form and bytes of the entry, or of that rank's copy. A per-rank one needs the rank."""
        form, pieces = self._pieces(name, rank)
        whole = np.zeros((*form.shape, form.dtype >> 11), np.uint8)
        covered = np.zeros(form.shape, int)
        for box, (writer, chunks) in pieces:
            region = tuple(slice(offset, offset + extent) for offset, extent in box)
            raw = np.frombuffer(self._chunks(self.writers[writer], chunks), np.uint8)
            whole[region] = raw.reshape(whole[region].shape)
            covered[region] += 1
        assert (covered == 1).all()
        return form, whole.tobytes()

    def _pieces(self, name, rank):
        entry, copies = self.entries[name], {}
        assert not entry.per_rank or rank in entry.writers
        has_own = rank is not None and (entry.per_rank or entry.difference == ALL_KEPT)
        if has_own and (own := self._record(rank, name.encode())):
            form, copies, pieces = own
            if entry.per_rank or form.kind != TENSOR:
                return form, [*pieces, *copies.items()]
        pieces = [piece for writer in entry.writers for piece in self._record(writer, name.encode())[2]]
        return entry.form, [(box, copies.get(box, source)) for box, source in pieces]

    def _record(self, number, name):
        writer = self.writers[number]
        index = Cursor((self.folder / "index" / writer.name).read_bytes())
        head = unframe(index.take(writer.head[0]), writer.head[1])
        assert (head.int(), head.uint()) == (self.manifest["step"], self.manifest["world_size"])
        head.uint()
        head.uints(head.uint())
        blocks = [(head.string(), index.take(head.uint()), head.uint()) for _ in range(head.uint())]
        while head:
            if head.string() == b"incremental":
                self.bases[writer] = [self._base(head) for _ in range(head.uint())]
        place = max((at for at, (first, _, _) in enumerate(blocks) if first <= name), default=0)
        self.seen[f"block {place}"] += 1
        block = unframe(*blocks[place][1:])
        while block:
            found, form, _flags = block.string(), block.form(), block.uint()
            claims, pieces = block.bytes(), block.bytes()
            if found == name:
                copies = {box: (number, chunks) for box, chunks in claims.copies(form)}
                return form, copies, [(box, (number, chunks)) for box, chunks in pieces.pieces(form)]
        return None

    def _base(self, head):
        name, save, (rank, nonce) = head.string().decode(), head.string().decode(), head.uints(2)
        head.uints(head.uint())
        assert (name, save) in [(need["name"], need["save"]) for need in self.manifest["needs"]]
        return self.root / name / save / "data" / f"{rank:05}-{nonce:08x}"

    def _stored(self, writer, base, number, offset, size):
        start = self.bases[writer][base - 1] if base else self.folder / "data" / writer.name
        with open(f"{start}-{number}", "rb") as file:
            file.seek(offset)
            return file.read(size)

    def _chunks(self, writer, chunks):
        parts, end = [], 0
        while chunks:
            codec, number, offset = chunks.uint(), chunks.uint(), end + chunks.int()
            size, raw_size, crc32c = chunks.uints(3)
            end = offset + size
            self.seen[f"codec {codec}"] += 1
            base, differences = 0, None
            if writer in self.bases:
                base, _digest, differences = chunks.uint(), chunks.bytes(), chunks.bytes()
                self.seen["reused"] += base > 0
            if codec == 1:
                raw = bytes(raw_size)
            else:
                stored = self._stored(writer, base, number, offset, size)
                raw = self._planes(Cursor(stored), raw_size) if codec == 3 else stored
                raw = unzstd(raw, raw_size) if codec == 2 else raw
                raw = self._exponents(Cursor(stored), raw_size) if codec == 4 else raw
            while differences:
                *place, crc32c_before = differences.uints(5)
                assert google_crc32c.value(raw) == crc32c_before
                raw = apply_difference(self._stored(writer, *place), raw)
                self.seen["differences"] += 1
            assert (len(raw), google_crc32c.value(raw)) == (raw_size, crc32c)
            parts.append(raw)
        return b"".join(parts)

    def _planes(self, stored, raw_size):
        (width,) = stored.take(1)
        count = raw_size // width
        headers = [(stored.take(1)[0], int.from_bytes(stored.take(3), "little")) for _ in range(width)]
        self.seen.update([f"width {width}", *(f"mode {mode}" for mode, _ in headers)])
        planes = [plane(mode, stored.take(size), count) for mode, size in headers]
        assert not stored
        rotated = np.stack([np.frombuffer(data, np.uint8) for data in planes], 1).view(f"<u{width}")
        return (rotated if width == 1 else rotated >> 1 | rotated << (8 * width - 1)).tobytes()

    def _exponents(self, stored, raw_size):
        width, rotation, symbol_bits, level_count = stored.take(4)
        levels = [stored.array(2 ** stored.take(1)[0] - 1) for _ in range(level_count)]
        groups, tail = divmod(raw_size, 64 * width)
        blocks = []
        for count in (min(groups - first, 128) for first in range(0, groups, 128)):
            plain = stored.array(count * 8 * (8 * width - symbol_bits)).reshape(count, -1)
            counts = [64 * count, *stored.array(2 * level_count).view("<u2").tolist()]
            symbols = self._symbols(stored, levels, counts).reshape(count, 64) & 2**symbol_bits - 1
            later_rows, planes = np.split(plain, [64 * (width - 1)], axis=1)
            first_row = symbols | from_planes(planes, count, 8 - symbol_bits) << symbol_bits
            rows = np.hstack([first_row.astype(np.uint8), later_rows]).reshape(count, width, -1, width)
            for k in range(1, width):
                rows[:, [0, k], :, k] = rows[:, [k, 0], :, k]
            turned = np.ascontiguousarray(rows).view(f"<u{width}").astype(np.uint64)
            left = ((rotation - 8 * np.arange(width)) % (8 * width)).astype(np.uint64).reshape(-1, 1, 1)
            blocks.append((turned << left | turned >> (8 * width - left)).astype(f"<u{width}").tobytes())
        blocks.append(stored.take(tail))
        assert not stored
        return b"".join(blocks)

    def _symbols(self, stored, levels, counts):
        if not levels:
            self.seen["literals"] += counts[0]
            return stored.array(counts[0])
        groups, bits = -(-counts[0] // 64), len(levels[0]).bit_length()
        codes = from_planes(stored.array(groups * bits * 8), groups, bits).ravel()
        symbols = np.append(levels[0], np.uint8(0))[codes]
        escapes = codes == len(levels[0])
        assert escapes.sum() == counts[1]
        symbols[escapes] = self._symbols(stored, levels[1:], counts[1:])
        return symbols[: counts[0]]


class Bits:
    def __init__(self, data):
        self.rest = iter(np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").tolist())

    def number(self, count):
        return sum(next(self.rest) << place for place in range(count))

    def numbers(self, count):
        order = self.number(5) if count else 0
        widths = [order + len(list(iter(self.rest.__next__, 1))) for _ in range(count)]
        return [2**width + self.number(width) - 2**order for width in widths]

    def members(self):
        return np.cumsum(np.array(self.numbers(self.number(19)), np.int64) + 1) - 1


def apply_difference(stored, base):
    width, limits, bits = stored[0], stored[1:4], Bits(stored[4:])
    elements = np.frombuffer(base, f"<u{width}").astype(np.int64)
    keys = elements << 1 >> 8 * (width - 1) & 0xFF
    classes = sum((keys > limit).astype(int) for limit in limits)
    for number in range(4):
        changed = np.flatnonzero(classes == number)[bits.members()]
        signs = np.array([-1 if bits.number(1) else 1 for _ in changed], np.int64)
        sizes, large = np.ones(len(changed), np.int64), bits.members()
        sizes[large] = np.array(bits.numbers(len(large)), np.int64) + 2
        elements[changed] += signs * sizes
    padding = list(bits.rest)
    assert len(padding) < 8 and not any(padding)
    return elements.astype(f"<u{width}").tobytes()


def from_planes(stored, groups, bits):
    """The 64 numbers of each group, whose planes run from the lowest bit up."""
    planes = np.unpackbits(stored, bitorder="little").reshape(groups, bits, 64)
    return (planes << np.arange(bits).reshape(-1, 1)).sum(axis=1)


def unzstd(stored, size):
    return zstandard.decompress(stored, max_output_size=size)


def plane(mode, stored, count):
    if mode != 3:
        return unzstd(stored, count) if mode == 2 else stored * (count if mode == 1 else 1)
    eighth = count // 8
    carriers = np.frombuffer(stored, np.uint8)[: 7 * eighth].reshape(7, eighth)
    riders = sum((carriers[k] & 1) << (k + 1) for k in range(7)).astype(np.uint8)
    return (carriers & 0xFE).tobytes() + stored[7 * eighth :] + riders.tobytes()
