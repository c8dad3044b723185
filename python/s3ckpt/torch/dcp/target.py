"""Which checkpoint a plug-in works on, and how DCP's `checkpoint_id` tells it."""

import dataclasses
import os
import re

from ...errors import InvalidError

CheckpointId = str | os.PathLike[str]


def _number(name: str, template: str | None) -> re.Match[str] | None:
    """Its first group is the step."""
    if template is not None:
        before, _, after = template.partition("{step}")
        return re.fullmatch(f"{re.escape(before)}(0|[1-9][0-9]*){re.escape(after)}", name)
    numbers = list(re.finditer("([0-9]+)", name))
    if len(numbers) > 1:
        marked = (re.search("steps?[-_=]?([0-9]+)", name, re.I), re.search("([0-9]+)[-_]?step", name, re.I))
        numbers = [match for match in marked if match][:1]
        if not numbers:
            raise InvalidError(f'which number in {name} is the step? Pass a template such as "run2-{{step}}"')
    if numbers and numbers[0][1] != str(int(numbers[0][1])):
        raise InvalidError(f"{name} pads its step with zeros. Leave them out; steps are ordered as numbers")
    return numbers[0] if numbers else None


@dataclasses.dataclass(frozen=True)
class Target:
    root: str | None
    step: int | None
    name: str | None
    template: str | None

    @staticmethod
    def given(root: CheckpointId | None, step: int | str | None, template: str | None) -> "Target":
        url = None if root is None else os.fspath(root)
        return (
            Target(url, None, step, template) if isinstance(step, str) else Target(url, step, None, template)
        )

    def at(self, checkpoint_id: CheckpointId | None) -> "Target":
        """The id is ROOT/NAME, or a name within the root. A name with a number in it is a step."""
        path = os.fspath(checkpoint_id or "").rstrip("/")
        if not path or path == (self.root or "").rstrip("/"):
            return self
        folder, slash, name = path.rpartition("/")
        if folder.lower() == "s3:/":
            raise InvalidError(f"the checkpoint_id {path} is only a bucket. Add a name, such as step-100")
        root = (folder or "/") if slash else self.root
        if match := _number(name, self.template):
            template = f"{name[: match.start(1)]}{{step}}{name[match.end(1) :]}"
            return Target(root, int(match[1]), None, template)
        return Target(root, self.step, name, self.template)

    @property
    def url(self) -> str:
        if self.root is None:
            raise InvalidError("pass a root, or a checkpoint_id such as s3://bucket/run/step-100")
        return self.root
