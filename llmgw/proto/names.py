"""What may be used as a name. Node ids reach file names and certificates, so they are the strictest."""

import re
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, StringConstraints

from llmgw.proto.address import AGENT_API_PORT, Address, check_host
from llmgw.util.errors import did_you_mean


def check_node_id(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", value):
        raise ValueError(
            f"{value!r} is not a node name: use up to 63 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit"
        )
    return value


def check_name(value: str) -> str:
    if not 0 < len(value) <= 200 or not value.isprintable() or value != value.strip():
        raise ValueError(
            f"{value[:80]!r} is not a name: use 1 to 200 printable characters, with no space at either end"
        )
    return value


def is_one_line(text: str) -> bool:
    """Unlike `isprintable`, it takes the joiners and wide spaces that some languages' names hold."""
    return not re.search(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", text)


BUILDS = {
    "llamacpp": ("auto", "cuda130", "cuda129", "cpu", "none"),
    "vllm": ("auto", "cu13", "cu129", "none"),
    "sglang": ("auto", "none"),
}
"""Each engine, by the name of its folder in `llmgw/engines`, and the builds that the operator can choose."""
ENGINES = tuple(BUILDS)
if TYPE_CHECKING:
    Engine = str
else:
    Engine = Literal[ENGINES]
LOCATION_PREFIX = "llmgw.io/"
LOCATIONS = ("site", "room", "row", "rack", "pdu")


def check_label_key(key: str) -> str:
    forms = ", ".join(LOCATION_PREFIX + kind for kind in LOCATIONS)
    if not 0 < len(key) <= 128 or not key.isprintable() or " " in key or "=" in key or key.endswith("-"):
        raise ValueError(
            f"{key[:80]!r} is not a label's key: use up to 128 characters with no space, no `=` and no final `-`. "
            "Write key=value to set a label and key- to remove one"
        )
    prefix, slash, kind = key.lower().partition("/")
    near = bool(slash) and (
        prefix.startswith("llmgw") or SequenceMatcher(None, prefix, "llmgw.io").ratio() > 0.8
    )
    if near and key not in (LOCATION_PREFIX + each for each in LOCATIONS):
        hint = did_you_mean(kind, LOCATIONS).replace("mean ", f"mean {LOCATION_PREFIX}")
        raise ValueError(f"{key!r} is not a location{hint}; the locations are {forms}")
    return key


def check_label_value(value: str) -> str:
    if not 0 < len(value) <= 256 or not value.isprintable() or not value.strip(" ,"):
        raise ValueError(
            f"{value[:80]!r} is not a label's value: use 1 to 256 printable characters. "
            "Write key=value to set a label and key- to remove one"
        )
    return value.strip()


def _engine_spelling(value: object) -> object:
    return re.sub(r"[._-]", "", value.lower()) if isinstance(value, str) else value


def engine_named(text: str) -> Engine | None:
    return next((engine for engine in ENGINES if engine == _engine_spelling(text)), None)


NodeId = Annotated[str, AfterValidator(check_node_id)]
Name = Annotated[str, AfterValidator(check_name)]
EngineName = Annotated[Engine, BeforeValidator(_engine_spelling)]
Labels = dict[
    Annotated[str, AfterValidator(check_label_key)], Annotated[str, AfterValidator(check_label_value)]
]
Word = Annotated[str, StringConstraints(max_length=256)]
Sentence = Annotated[str, StringConstraints(max_length=2000)]
"""These two bound the free text that a node sends."""
Device = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:@-]{0,63}$")]
"""A network interface or an RDMA adapter."""
FABRIC_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"
FabricName = Annotated[str, StringConstraints(pattern=FABRIC_NAME)]
ReplicaId = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


ServerAddress = Annotated[str, AfterValidator(lambda text: str(Address.parse(text, AGENT_API_PORT)))]
Host = Annotated[str, AfterValidator(check_host)]
