"""One call to restore: it plans, checks that nothing is lost, and loads once the bytes have arrived.

A plan changes nothing, so it can be made twice. The first shows what no rank has a place for, and which live
tensors share memory. The second, if one is needed, creates the former and separates the latter.
"""

import contextlib
import functools
import operator
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..errors import Error, InvalidError, MismatchError
from ..job import log
from ..paths import Path, join
from ..records import Info, Report
from ..root import Root
from ..state import State
from . import forecast
from .aliases import Aliases
from .attempt import Attempt, check_mode
from .parts import add_parts
from .ranks import Ranks
from .reader import Findings, Phase, Reader
from .relay import Relay
from .saved import Rename, Saved
from .survey import Survey

_USED, _EXPECTED, _IN_MODULE = 1, 2, 4
_PARTLY_WRITTEN = "The state is partly written: restore it again before using it"


@dataclass(frozen=True)
class Restored:
    info: Info
    report: Report
    #: In this rank's state, and left as they were, since the checkpoint has nothing for them.
    missing: tuple[str, ...]
    #: In the checkpoint, and in the state of no rank.
    unused: tuple[str, ...]

    @property
    def step(self) -> int | None:
        return self.info.step


def _combine(each: list[bytes]) -> bytes:
    bits = functools.reduce(operator.or_, (int.from_bytes(usage, "little") for usage in each))
    return bits.to_bytes(max(map(len, each)), "little")


def _listed(heading: str, names: Iterable[str]) -> list[str]:
    text = ", ".join(names)
    return [f"{heading}: {text}"] if text else []


class Restore:
    """`prepare` and `finish` are collectives. `prepare` may be called again, for an older checkpoint."""

    def __init__(
        self,
        ranks: Ranks,
        state: Mapping[Any, Any],
        *,
        mode: str,
        device: torch.device,
        strict: bool,
        cast: bool,
        rename: Rename | None,
        allow_pickle: bool,
    ) -> None:
        #: Whether there was a checkpoint to look at.
        self.found = False
        self._reads_begun = 0
        self._reader: Reader | None = None
        self._relay: Relay | None = None
        self._usage: dict[str, int] = {}
        self._ranks = ranks
        self._mode = mode
        self._reading: dict[str, Any] = {"device": device, "strict": strict, "cast": cast}
        self._rename = rename
        self._allow_pickle = allow_pickle
        self._start = Attempt()
        self._start.run(check_mode, mode)
        self._survey = self._start.run(Survey, state, allow_pickle)
        self.gpus = self._survey.gpus if self._survey else set()

    def check_state(self) -> None:
        self._start.check()

    def reserve_ahead(self, root: Root) -> None:
        """A collective, for after the restore, or after finding that there is nothing to restore."""
        forecast.reserve_ahead(root, self._ranks, self._survey)

    def prepare(self, checkpoint: Checkpoint, described: State) -> None:
        self.found, self._reader = True, None
        attempt = Attempt(self._start.failure)
        saved = attempt.run(self._open, checkpoint, self._survey)
        first = attempt.run(self._plan, saved, self._survey, None)
        self._gather_usage(first)
        reader = attempt.run(self._improve, first)
        self._gather_usage(reader)
        attempt.run(self._check, reader)
        self._relay = Relay(self._ranks, None if attempt.failure else reader)
        add_parts(described, self._relay.parts, self._ranks, "restore")
        if self._ranks.first_failure("failed" if attempt.failure else "") is None:
            self._reads_begun += 1
        attempt.check()
        self._reader = reader

    def _open(self, checkpoint: Checkpoint, survey: Survey) -> Saved:
        def wanted(path: Path) -> bool:
            return path[0] in survey.root.children

        info, size = checkpoint.info, self._ranks.size
        rank = self._ranks.rank if info.world_size == size else None
        saved = Saved(checkpoint, rank, wanted, self._rename, self._allow_pickle)
        if saved.local and (rank is None or self._mode == "full"):
            raise MismatchError(
                f'{info.name} was saved with mode="local" by {info.world_size} ranks, so it restores only '
                f"as it was, on as many, and not in {self._mode} mode on {size}. To move it, restore it "
                'there and save it with mode="sharded"'
            )
        if self._mode == "full" and survey.sharded:
            raise InvalidError(
                f'mode="full" restores whole tensors, but {join(survey.sharded[0])} is sharded. Give an '
                "unsharded object, or None to get a dict of whole tensors"
            )
        return saved

    def _plan(self, saved: Saved, survey: Survey, findings: Findings | None) -> Reader:
        meshes = None if self._mode == "full" else list(dict.fromkeys(survey.meshes.values()))
        reader = Reader(saved, **self._reading, meshes=meshes, findings=findings, world_size=self._ranks.size)
        root = survey.root
        nodes = reader.children_like(saved.root, root.children)
        planned = root.plan_children(reader, nodes, ())
        for key in planned:
            reader.expect(nodes.get(key))
        pairs = zip(root.value.items(), planned.values(), strict=True)
        if changed := {key: new for (key, old), new in pairs if new is not old}:
            if not isinstance(survey.state, MutableMapping):
                raise InvalidError(f"the state cannot take new values for {list(changed)}. Pass a dict")
            reader.later((), functools.partial(survey.state.update, changed))
        for step in reader.closing:
            step()
        return reader

    def _improve(self, first: Reader) -> Reader:
        aliases, reader = Aliases(first), first
        if aliases.displaced or first.wants_findings:
            assert self._survey is not None
            first.release()
            reader = self._plan(
                first.saved, self._survey, Findings(frozenset(self._unused()), aliases.displaced)
            )
        aliases.settle(reader)
        return reader

    def _gather_usage(self, reader: Reader | None) -> None:
        """Finds, for each saved name, whether any rank uses it and whether any expects it to be used."""
        names = reader.saved.names if reader else []
        mine = bytearray(len(names))
        for index, name in enumerate(names):
            assert reader is not None
            mine[index] = _USED * (name in reader.used)
            if name in reader.expected:
                mine[index] |= _EXPECTED | _IN_MODULE * reader.expected[name]
        self._usage = dict(zip(names, self._ranks.derive("usage", bytes(mine), _combine), strict=False))

    def _unused(self) -> list[str]:
        return [name for name, usage in self._usage.items() if not usage & _USED]

    def _dropped(self, reader: Reader, *, in_module: bool) -> list[str]:
        """What was saved under a restored key and has no place. Only this rank can take its own copy."""
        return [
            name
            for name, usage in self._usage.items()
            if usage & _EXPECTED and bool(usage & _IN_MODULE) == in_module
            if not usage & _USED or (name in reader.own_copies and name not in reader.used)
        ]

    def _check(self, reader: Reader) -> None:
        """Raises one error for all that does not fit."""
        lines = list(dict.fromkeys(reader.problems))
        if reader.strict:
            absent = _listed(
                "missing from it", (name for name in reader.missing if name not in reader.foreign)
            )
            absent += _listed("in it, but not in the module", self._dropped(reader, in_module=True))
            if absent:
                lines += [
                    *absent,
                    "Pass rename={old: new} for keys that have moved, or strict=False to go without",
                ]
            if dropped := _listed(
                "in it, but with no place in the state", self._dropped(reader, in_module=False)
            ):
                lines += [
                    *dropped,
                    "Build the state as it was at the save, with all its objects and scopes and every "
                    "add_param_group, or pass strict=False to drop these",
                ]
            if foreign := [name for name in reader.missing if name in reader.foreign]:
                lines += _listed(f"saved for each of {reader.saved.info.world_size} ranks", foreign)
                lines.append(
                    "These restore only on that world size, as do tensor subclasses whose layout cannot "
                    "be cut. On another, mark them PerRank(..., optional=True) or pass strict=False. "
                    "read(step, keys, rank=N) gives any old rank's copy"
                )
        if lines:
            error = MismatchError("\n  ".join([f"the state does not fit {reader.saved.info.name}:", *lines]))
            error.missing, error.unused = tuple(reader.missing), tuple(self._unused())
            raise error

    def explain(self, error: Error) -> None:
        """Adds to the error of a failed restore that the state has been written to, if it may have been."""
        if self._reads_begun:
            error.partly_written = True
            error.args = (f"{str(error).rstrip('.')}. {_PARTLY_WRITTEN}",)

    def finish(self, report: Report) -> Restored:
        """Runs every load even after one has failed, since the other ranks may be in its collectives."""
        reader, failures = self._reader, []
        assert reader is not None and self._relay is not None
        try:
            self._relay.run()
        except Error as lost:
            self.explain(lost)
            raise
        for phase, path, load in sorted(reader.loads, key=operator.itemgetter(0)):
            try:
                with torch.no_grad() if phase == Phase.COPIES else contextlib.nullcontext():
                    load()
            except Exception as failure:
                kind = "" if isinstance(failure, Error) else f"{type(failure).__name__}: "
                failures.append((f"loading {join(path) or 'the state'} failed: {kind}{failure}", failure))
        reader.release()
        if first := self._ranks.first_failure(failures[0][0] if failures else ""):
            rank, message = (self._ranks.rank, failures[0][0]) if failures else first
            error = MismatchError(f"restore of {reader.saved.info.name} on rank {rank}: {message}")
            error.rank = rank
            self.explain(error)
            raise error from failures[0][1] if failures else None
        self._warn(reader)
        return Restored(
            reader.saved.info, report, (*reader.missing, *reader.tolerated), tuple(self._unused())
        )

    def _warn(self, reader: Reader) -> None:
        name = reader.saved.info.name
        if left := reader.missing + reader.tolerated:
            fate = "left unchanged" if self._reads_begun == 1 else "perhaps partly written from a damaged one"
            log.warning("%s has nothing on this world size for %s, %s", name, ", ".join(left), fate)
        if dropped := self._dropped(reader, in_module=True):
            log.warning("%s holds %s, which no module took", name, ", ".join(dropped))
        if dropped := self._dropped(reader, in_module=False):
            log.warning("%s holds %s, for which the state has no place", name, ", ".join(dropped))
        reader.warn()
