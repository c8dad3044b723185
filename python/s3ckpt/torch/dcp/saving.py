"""The plug-in for dcp.save and dcp.async_save."""

import dataclasses
import io
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ...errors import InvalidError
from ...options import IfExists, RootOptions
from ...root import new_run_id
from ..tensors import as_numbers
from . import staging
from .target import CheckpointId, Target
from .upload import Save, Seat, Share, path_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Arrived(threading.local):
    seat: Seat | None = None


_arrived = _Arrived()


def _arrive(seat: Seat) -> None:
    _arrived.seat = seat


@dataclasses.dataclass(frozen=True)
class _Ticket:
    """Carries a seat to a rank inside its plan, and hands it over as the plan is unpickled there.

    Reading it from the plan would not do: a planner that caches swaps the plan that arrived for an old one.
    """

    seat: Seat

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.seat,)


class StorageWriter(dcp.StorageWriter, AsyncStager):
    """Saves as `step`, or under a name if that is a string, or where DCP's `checkpoint_id` says.

    The keywords are those of Checkpointer and of its `save`. It may be used for one save after another.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        root: CheckpointId | None = None,
        step: int | str | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        if_exists: IfExists = "refuse",
        rewind: bool = False,
        allow_pickle: bool = False,
        **options: "Unpack[RootOptions]",
    ) -> None:
        self._given = Target.given(root, step, options.get("template"))
        self._save = Save(self._given, options, as_numbers(metrics), if_exists, rewind)
        self._allow_pickle = allow_pickle
        self._seat: Seat | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: CheckpointId) -> bool:
        return "://" not in str(checkpoint_id).lower().removeprefix("s3://")

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        self._save = dataclasses.replace(self._save, target=self._given.at(checkpoint_id))

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return staging.stage(state_dict)

    def synchronize_staging(self) -> None:
        staging.wait()

    def close(self) -> None:
        """Frees the memory in which `async_save` staged, which the process otherwise keeps for the next."""
        staging.free()

    def storage_meta(self) -> None:
        """DCP asks for this before its planner sees the state."""
        staging.wait()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        staging.wait()
        _arrived.seat = self._seat = None
        if not kwargs.get("use_collectives", True):
            raise InvalidError(
                "with use_collectives=False no rank learns that all have finished, so the checkpoint could "
                "not be committed atomically. Leave it out, or use s3ckpt.torch.Checkpointer"
            )
        target = self._save.target
        if target.step is None and target.name is None:
            raise InvalidError(f"pass step=, or a checkpoint_id such as {target.url.rstrip('/')}/step-100")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        run_id = new_run_id()
        if len(plans) == 1:
            _arrive(Seat(run_id, 0, 1))
            return plans
        return [
            dataclasses.replace(plan, storage_data=_Ticket(Seat(run_id, rank, len(plans))))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        self._seat, _arrived.seat = _arrived.seat, None
        if self._seat is None:
            raise InvalidError("the coordinator's plan did not come from s3ckpt. Give every rank this writer")
        share = Share(self._allow_pickle)
        for item in plan.items:
            path, data = path_of(item.index.fqn, plan.planner_data), planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                share.add_pickled(path, data)
            else:
                assert item.tensor_data is not None
                share.add_tensor(path, data, item.tensor_data.size, item.tensor_data.chunk.offsets)
        report = self._save.upload(self._seat, share)
        # One result stands for the whole rank, which must send its receipt even if it had nothing to write.
        written: Future[list[WriteResult]] = Future()
        written.set_result([WriteResult(MetadataIndex(""), report.stored_bytes, report.receipt)])
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        assert self._seat is not None
        receipts = [result.storage_data for of_rank in results for result in of_rank]
        if all(receipts):  # Otherwise the step exists, and was to be skipped.
            self._save.commit(self._seat, receipts, metadata)
