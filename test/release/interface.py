"""What a compiled program relies on in the public header, as facts by name, and which changes break it.

Run by `make freeze`, it records the header's additions in interface.txt.
"""

import re
import sys
from pathlib import Path

import cffi
from build_native import HEADER, declarations

RECORD = Path(__file__).with_name("interface.txt")
# Callers allocate or embed these, and they have no size field.
FIXED_STRUCTS = ("s3ckpt_error", "s3ckpt_limits", "s3ckpt_norms", "s3ckpt_progress", "s3ckpt_spread")
UNFROZEN_MACROS = ("S3CKPT_H", "S3CKPT_API", "S3CKPT_VERSION")


def describe(header):
    ffi, text, facts = cffi.FFI(), declarations(header), {}
    ffi.cdef(text)
    for name in ffi.list_types()[0]:
        kind = ffi.typeof(name)
        if kind.kind == "struct" and kind.fields:
            facts[f"size {name}"] = str(ffi.sizeof(kind))
            for member, field in kind.fields:
                facts[f"member {name}.{member}"] = f"{field.offset} {field.type.cname}"
        else:
            facts[f"type {name}"] = kind.kind

    # cffi tells a function's type only once it has found its address, so each is declared again as a pointer.
    prototypes = re.findall(r"^ *([\w *]+?)\b(s3ckpt_\w+)(\([^;]*\));", text, re.MULTILINE)
    assert len(prototypes) == len(re.findall(r"^S3CKPT_API", header, re.MULTILINE))
    for result, name, parameters in prototypes:
        facts[f"function {name}"] = ffi.typeof(f"{result}(*){parameters}").cname

    constants = ffi.dlopen(None)
    facts |= {f"constant {n}": str(getattr(constants, n)) for n in dir(constants) if n.startswith("S3CKPT_")}
    for_c = header.partition("---- C++ ----")[0].replace("\\\n", "")
    for name, body in re.findall(r"^#define (\w+)(.*)", for_c, re.MULTILINE):
        if name not in UNFROZEN_MACROS:
            facts[f"macro {name}"] = " ".join(body.split())
    return facts


def recorded():
    return dict(line.split(": ", 1) for line in RECORD.read_text().splitlines())


def breaks(old, new):
    found = []
    for name, fact in old.items():
        what, subject = name.split()
        if name not in new:
            found.append(f"{name} is gone")
        elif new[name] != fact and (what != "size" or subject in FIXED_STRUCTS):
            found.append(f"{name} was {fact}, and is {new[name]}")
    for name in new.keys() - old.keys():
        what, subject = name.split()
        # Old programs leave padding unset, so a member may not move into it.
        if what == "member" and int(new[name].split()[0]) < int(old.get(f"size {subject.split('.')[0]}", 0)):
            found.append(f"{name} lies within the struct's old size")
    return found


if __name__ == "__main__":
    current = describe(HEADER.read_text())
    if problems := breaks(recorded(), current):
        sys.exit("\n".join(["These would break programs built against a release:", *problems]))
    RECORD.write_text("".join(f"{name}: {fact}\n" for name, fact in current.items()))
