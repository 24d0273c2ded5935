"""The building: its domains, their power caps, and holds on them. A domain is written `rack:r1`."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import combinations
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from llmgw.proto.base import Settings
from llmgw.proto.names import LOCATION_PREFIX, LOCATIONS
from llmgw.proto.units import Power
from llmgw.util.errors import did_you_mean


def check_domain(text: str) -> str:
    kind, _, name = (part.strip() for part in text.partition(":"))
    kind = kind.lower().removeprefix(LOCATION_PREFIX)
    if kind not in LOCATIONS or not name or not name.isprintable() or len(name) > 256:
        hint = "" if kind in LOCATIONS else did_you_mean(kind, LOCATIONS)
        raise ValueError(
            f"{text[:80]!r} is not a domain{hint}; write KIND:NAME, such as rack:r1, "
            f"where KIND is {', '.join(LOCATIONS[:-1])} or {LOCATIONS[-1]}"
        )
    return f"{kind}:{name}"


Domain = Annotated[str, AfterValidator(check_domain)]


def domains_of(labels: Mapping[str, str]) -> tuple[str, ...]:
    """From the site down. A node on two feeds, `p1,p2`, is in both."""
    return _domains(tuple(map(labels.get, _LOCATION_LABELS)))


_LOCATION_LABELS = [LOCATION_PREFIX + kind for kind in LOCATIONS]


@lru_cache(maxsize=4096)
def _domains(values: tuple[str | None, ...]) -> tuple[str, ...]:
    """Cached, since every plan asks this of every node."""
    found = []
    for kind, value in zip(LOCATIONS, (value or "" for value in values), strict=True):
        names = value.split(",") if kind == "pdu" else [value]
        found += [f"{kind}:{name.strip()}" for name in names if name.strip()]
    return tuple(dict.fromkeys(found))


NESTED = ("site", "room", "row", "rack")
"""Each lies within one of the kind before it. A feed may run anywhere."""


class Clash(NamedTuple):
    """A domain that its nodes' labels put in several places, as `rack:r1` in `room:a` and `room:b`."""

    domain: str
    places: dict[str, list[str]]
    """The nodes in each."""

    @property
    def outer_key(self) -> str:
        return LOCATION_PREFIX + next(iter(self.places)).partition(":")[0]

    @property
    def what(self) -> str:
        places = " and ".join(f"{place} ({ids[0]})" for place, ids in list(self.places.items())[:4])
        return f"{self.domain} cannot be in {places}, since holds and caps would take them for one"

    @property
    def advice(self) -> str:
        kind, _, name = self.domain.partition(":")
        outer = list(self.places)[-1].partition(":")[2]
        return f"give each {kind} a name of its own, such as {LOCATION_PREFIX}{kind}={outer}-{name}"


def clashes(labels: Mapping[str, Mapping[str, str]]) -> list[Clash]:
    """`labels` are by node. A node that does not name the outer domain clashes with none."""
    places: defaultdict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
    for node, own in sorted(labels.items()):
        nested = [domain for domain in domains_of(own) if domain.partition(":")[0] in NESTED]
        for outer, inner in combinations(nested, 2):
            places[inner, outer.partition(":")[0]].setdefault(outer, []).append(node)
    return [Clash(domain, found) for (domain, _), found in sorted(places.items()) if len(found) > 1]


class Estimates(Settings):
    """Gives the power to assume where a node neither declares nor reports its own."""

    base_power: Power | None = None
    """What a node draws with its GPUs idle."""
    gpu_power: dict[str, Power] = Field(default_factory=dict)
    """By GPU class."""


class FacilitySettings(Settings):
    """Sets the domains' power caps, as `facility` in server.yaml."""

    margin: float = Field(0.1, ge=0, lt=1)
    """A domain is full at cap x (1 - margin)."""
    budgets: dict[Domain, Power] = Field(default_factory=dict)
    """Each domain's power cap, such as `{"rack:r1": 20kW}`. A server copies those that are new or edited into the
    store when it starts. `llmgw ctl facility budget` changes one with no restart, and removes one."""
    estimates: Estimates = Field(default_factory=Estimates)
    """The draw to assume where a node neither declares nor reports one."""
