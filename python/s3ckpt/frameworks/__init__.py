"""Adapters for trainers, one module each. docs/integrations.md is the manual.

An adapter only maps a framework's objects onto a Checkpointer's state. A framework is imported with its own
adapter, and not before.
"""

import functools
import importlib.metadata

from ..job import log

#: The releases that the adapters are tested with. They read attributes that a framework may move at any time.
KNOWN_VERSIONS = {
    "accelerate": "1.16",
    "deepspeed": "0.20",
    "lightning": "2.6",
    "megatron-core": "0.21",
    "peft": "0.22",
    "torchtitan": "0.4",
    "transformers": "5.17",
}


@functools.cache
def check_version(package: str) -> None:
    """Warns, once, of a release that the adapter does not know."""
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        found = "(run from a checkout)"
    if found.split(".")[:2] != KNOWN_VERSIONS[package].split("."):
        log.warning(
            "s3ckpt knows %s %s, and this is %s. Check that a short run resumes to the same losses",
            package,
            KNOWN_VERSIONS[package],
            found,
        )
