"""The cluster file: all that operators have asked for. A section that is None is not in the file."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from llmgw.proto.accounts import AccountChange, Email, FullName, Role, Uid, UidRange, check_login
from llmgw.proto.base import Message
from llmgw.proto.facility import Domain
from llmgw.proto.groups import Budget, GroupName, ModelNames
from llmgw.proto.keys import Allowance
from llmgw.proto.models import ModelList
from llmgw.proto.names import NodeId, check_label_key, check_label_value
from llmgw.proto.slurm import AutoOn, Nodes, ScheduleRequest, Shared, Word
from llmgw.proto.slurm_site import LONGEST_FILE
from llmgw.proto.units import Power
from llmgw.proto.views import Body

NodeLabels = Annotated[
    dict[
        Annotated[str, AfterValidator(check_label_key)],
        Annotated[str, AfterValidator(check_label_value)] | None,
    ],
    Field(max_length=256),
]
"""None hides the label that the node gives itself."""


def _each_once(key: str) -> Callable[[list[Any]], list[Any]]:
    def check(entries: list[Any]) -> list[Any]:
        for name, times in Counter(getattr(entry, key) for entry in entries).items():
            if times > 1 and name is not None:
                raise ValueError(f"two entries have the {key} {name!r}; change or remove one")
        return entries

    return check


class SlurmSection(Body):
    """Slurm's settings. With no `controller`, Slurm is off."""

    controller: NodeId | None = None
    existing: bool = False
    cluster: Word = "llmgw"
    partition: Word = "batch"
    all_nodes: bool = False
    excluded: Nodes = Field(default_factory=list)
    """Taken out of `all_nodes`."""
    nodes: Nodes = Field(default_factory=list)
    """With `all_nodes`, only those that it would not take by itself."""
    names: dict[NodeId, NodeId] = Field(default_factory=dict)
    shared: Shared | None = None
    users: Literal["llmgw", "site"] = "site"
    controller_logins: bool = False
    uids: UidRange | None = None
    containers: bool = False
    digests: dict[str, str] = Field(default_factory=dict)
    auto: AutoOn | None = None
    config: str | None = Field(None, max_length=LONGEST_FILE)
    """The site's own lines of slurm.conf."""

    @model_validator(mode="after")
    def _in_or_out(self) -> Self:
        if both := set(self.nodes) & set(self.excluded):
            raise ValueError(f"{min(both)} is in both `nodes` and `excluded`; remove it from one")
        return self


class GroupEntry(Body):
    """A group. Its members name it in their `groups`."""

    name: GroupName
    models: ModelNames | None = None
    budget: Budget | None = None


class AccountEntry(Body):
    """An account, without its password, keys and tokens."""

    login: Annotated[str, AfterValidator(check_login)]
    sso: str | None = Field(None, min_length=1, max_length=255)
    """Its holder's subject at the issuer, if single sign-on has made the account."""
    uid: Uid | None = None
    """None keeps the account's, or takes the next of the range."""
    name: FullName = ""
    email: Email = ""
    role: Role = "user"
    groups: list[GroupName] = Field(default_factory=list, max_length=200)
    budget: Budget | None = None
    ssh_keys: list[str] | None = Field(None, max_length=100)
    """None leaves them to the account's owner."""

    def change_from(self, earlier: "AccountEntry") -> AccountChange:
        changed = {key: value for key, value in self if value != getattr(earlier, key)}
        if "ssh_keys" in changed:
            changed["ssh_keys"] = self.ssh_keys or []
        return AccountChange(**changed, clear=["budget"] if earlier.budget and not self.budget else [])


class ClusterFile(Body):
    """What `ctl get` prints."""

    models: ModelList | None = None
    labels: dict[NodeId, NodeLabels] | None = None
    power_budgets: dict[Domain, Power] | None = None
    slurm: SlurmSection | None = None
    schedules: Annotated[list[ScheduleRequest], AfterValidator(_each_once("name"))] | None = None
    groups: Annotated[list[GroupEntry], AfterValidator(_each_once("name"))] | None = None
    accounts: (
        Annotated[list[AccountEntry], AfterValidator(_each_once("login")), AfterValidator(_each_once("uid"))]
        | None
    ) = None
    allowances: Annotated[list[Allowance], AfterValidator(_each_once("account"))] | None = None

    @property
    def sections(self) -> list[str]:
        return [name for name in ClusterFile.model_fields if getattr(self, name) is not None]


class FileWithModels(ClusterFile):
    """A models file, or a cluster file of which only the models are wanted."""

    models: ModelList


class ApplyFile(ClusterFile):
    """A cluster file, and how to apply it."""

    dry_run: bool = False
    prune: bool = False
    """Removes what the file's sections lack."""
    confirmed: list[str] | None = None
    """The `what` of each removal that a person has agreed to. With any other, the request is refused."""
    partial: bool = False
    """Leaves out what cannot be applied yet, where otherwise nothing would be applied."""
    refresh: bool = False
    """Reads each model's source again, and retries those that have failed, as `/apply` does."""
    stage: bool = False
    may_interrupt: bool = False


class Edit(Message):
    """What applying a file does to one entry."""

    what: str
    """Such as `account ana`."""
    action: Literal["created", "updated", "deleted"]
    fields: list[str] = Field(default_factory=list)
    """Such as `role: user -> admin`."""
