"""One entry of the list."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from llmgw.proto.views import ProblemKind, ProblemView, Severity, SubjectType
from llmgw.util.readable import few

ActionName = Literal[
    "accept-gpus",
    "apply",
    "confirm-restore",
    "drain",
    "engine-build",
    "hold",
    "reclaim",
    "release",
    "scale",
    "uncordon",
]


@dataclass(frozen=True)
class Remedy:
    """The operator's action that is most likely to mend a problem, for an interface that can offer it."""

    action: ActionName
    arguments: Mapping[str, str | int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Something that needs an operator's attention, and what to do about it."""

    kind: ProblemKind
    severity: Severity
    about: SubjectType
    names: list[str]
    """Nodes with the same trouble are one problem, so that a dead switch does not fill the list."""
    title: str
    detail: str
    advice: str
    """What to do, for someone at a terminal."""
    remedy: Remedy | None = None

    @property
    def subject(self) -> str:
        return few(self.names, 3)

    def view(self) -> ProblemView:
        return ProblemView(
            severity=self.severity,
            subject=self.subject,
            what=f"{self.title}: {self.detail}" if self.detail else self.title,
            fix=self.advice,
            kind=self.kind,
            about=self.about,
            names=self.names,
        )
