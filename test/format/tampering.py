"""Rewrites the records of a stored checkpoint, and gives them good checksums again."""

import json

import google_crc32c
import zstandard
from reader import Cursor


def rewrite(manifest, text):
    manifest.write_bytes(text + b',\n  "crc32c": "%08x"\n}\n' % google_crc32c.value(text))


def change(manifest, **fields):
    record = json.loads(manifest.read_bytes()) | fields
    del record["crc32c"]
    rewrite(manifest, json.dumps(record).encode()[:-1])


def uints(*numbers):
    out = bytearray()
    for number in numbers:
        while number > 127:
            out.append(number & 127 | 128)
            number >>= 7
        out.append(number)
    return bytes(out)


def read_catalog(manifest):
    return zstandard.decompress(next(manifest.parent.glob("*/catalog-*")).read_bytes())


def replace_catalog(manifest, stored):
    next(manifest.parent.glob("*/catalog-*")).write_bytes(stored)
    about = json.loads(manifest.read_bytes())["catalog"]
    change(manifest, catalog=about | {"size": len(stored), "crc32c": google_crc32c.value(stored)})


def edit_index(manifest, edit_block, head_suffix=b""):
    """For a checkpoint of one rank, whose index has one block."""
    path = next(manifest.parent.glob("*/index/*"))
    catalog = Cursor(read_catalog(manifest))
    count, rank, nonce, _, head_size, _ = catalog.uints(6)
    old_block = path.read_bytes()[head_size:]
    block = zstandard.compress(edit_block(zstandard.decompress(old_block)))
    old_frame, frame = (uints(len(each), google_crc32c.value(each)) for each in (old_block, block))
    head = zstandard.decompress(path.read_bytes()[:head_size])
    head = zstandard.compress(head.replace(old_frame, frame) + head_suffix)
    path.write_bytes(head + block)
    writer = uints(count, rank, nonce, len(head + block), len(head), google_crc32c.value(head))
    replace_catalog(manifest, zstandard.compress(writer + catalog.data[catalog.at :]))
