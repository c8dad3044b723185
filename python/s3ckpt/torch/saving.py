"""The steps from a user's state to the library's, for a save."""

import json
from collections.abc import Mapping
from typing import Any

from .. import values
from ..state import State
from .attempt import Attempt, check_mode
from .files import Files, model_config, read_files
from .ownership import Agreement
from .parts import add_parts
from .ranks import Ranks
from .survey import Survey
from .writer import Writer


def state_to_save(
    ranks: Ranks,
    state: Mapping[Any, Any],
    files: Files | None,
    mode: str,
    *,
    overlap: bool,
    allow_pickle: bool,
) -> tuple[State, set[int]]:
    """A collective. Returns the library's state, and the GPUs that hold any of it."""
    writer = Writer(local=mode == "local", overlap=overlap, allow_pickle=allow_pickle)

    def introduce(survey: Survey) -> list[list[str]]:
        groups = [identity for each in survey.optimizers for identity in each.group_identities()]
        return [groups, [name for each in survey.optimizers for name in each.updated_loans()]]

    def write(survey: Survey) -> tuple[list[str], str]:
        for optimizer in survey.optimizers:
            optimizer.agreed = agreed
        survey.root.save(writer, ())
        model = survey.modules.get(("model",))
        described = (model.view.files or model_config(model.module)) if model else {}
        for name, data in {**described, **read_files(files)}.items():
            writer.file(name, data)
        return writer.facts()

    attempt = Attempt()
    attempt.run(check_mode, mode)
    survey = attempt.run(Survey, state, allow_pickle)
    agreed = ranks.derive(
        "optimizers", json.dumps(attempt.run(introduce, survey) or [[], []]).encode(), Agreement.of
    )
    census = ranks.census(*(attempt.run(write, survey) or ([], "")))
    described = State()
    add_parts(described, attempt.run(writer.finish, census) or [], ranks, "save")
    attempt.check()
    if writer.needs_feature:
        described.require(values.FEATURE)
    return described, survey.gpus if survey else set()
