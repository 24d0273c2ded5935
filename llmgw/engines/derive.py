"""Chooses how a model with no profile runs on the GPUs that a fleet has."""

from collections.abc import Iterator, Sequence

from llmgw.engines import fitting
from llmgw.engines.fitting import GOOD_CONTEXT, SHORT_CONTEXT, Attempt, Option, changed, room_on
from llmgw.engines.memory import Workload
from llmgw.engines.node_kinds import MAX_NODES, NodeKind
from llmgw.engines.registry import ENGINES
from llmgw.engines.shares import as_shares
from llmgw.proto.errors import BadInput
from llmgw.proto.models import Profile

_MAX_GPUS = 64
_USUAL_NODE = NodeKind("", 0, per_node=8)


def derive(work: Workload, wish: Profile, kinds: Sequence[NodeKind]) -> list[Option]:
    """`wish` has the engine, and the model's arguments, context and slots. Best first, and empty if none fits."""
    suitable = [kind for kind in kinds if wish.engine in kind.engines and kind.memory]
    for attempts in (fitting.WITH_ALL_SLOTS, fitting.WITH_FEWER_SLOTS):
        fits = [option for kind in suitable if (option := _smallest(work, wish, kind, kinds, attempts))]
        if fits:
            break
    fits.sort(key=_rank)
    ways = [as_shares(work, wish, option) or [option] for option in fits]
    return fitting.distinct([way[0] for way in ways] + [later for way in ways for later in way[1:]])


def unmet(work: Workload, wish: Profile, kinds: Sequence[NodeKind]) -> list[Option]:
    """What a model that fits nowhere would take, so that the planner can say what each node lacks."""
    as_it_is = {kind._replace(connected=MAX_NODES): kind for kind in kinds}
    if on_more_nodes := derive(work, wish, list(as_it_is)):
        return [option._replace(kind=option.kind and as_it_is[option.kind]) for option in on_more_nodes]
    profile = next(_splits(work, wish, _USUAL_NODE), changed(wish, gpus=1))
    if not ENGINES[wish.engine].memory.can_share(wish):
        # Whoever sets the engine's memory by hand may know better than the estimate, so it gets its best chance.
        largest = max(kinds, key=lambda kind: kind.memory * kind.per_node, default=_USUAL_NODE)
        splits = [profile, *_splits(work, wish, largest._replace(connected=1))]
        return [fitting.unfitted(work, splits[-1], SHORT_CONTEXT, largest if kinds else None)]
    option = fitting.unfitted(work, profile, GOOD_CONTEXT)
    if option.need is None:
        return [option]
    return [option._replace(profile=changed(option.profile, gpu_memory=option.need.total))]


def _rank(option: Option) -> tuple[int, ...]:
    """What gave up slots or context comes last. Smaller GPUs come first, which leaves the larger to large models."""
    profile, kind = option.profile, option.kind
    slots = (profile.slots or 0) // ENGINES[profile.engine].command.layout(profile).data
    context = min(profile.context or 0, GOOD_CONTEXT)
    return -slots, -context, profile.nodes, profile.gpu_count, kind.memory if kind else 0


def _smallest(
    work: Workload, wish: Profile, kind: NodeKind, kinds: Sequence[NodeKind], attempts: Sequence[Attempt]
) -> Option | None:
    splits = list(_splits(work, wish, kind))
    for attempt in attempts:
        fits = filter(None, (_fit(work, split, kind, kinds, attempt) for split in splits))
        found = next(fits, None) if attempt.tokens == GOOD_CONTEXT else _nearly_longest(list(fits))
        if found:
            return found
    return None


def _nearly_longest(fits: list[Option]) -> Option | None:
    """Further GPUs are not worth a context that is only a little longer."""
    longest = max((option.profile.context or 0 for option in fits), default=0)
    return next((option for option in fits if (option.profile.context or 0) >= 0.75 * longest), None)


def _fit(
    work: Workload, profile: Profile, kind: NodeKind, kinds: Sequence[NodeKind], attempt: Attempt
) -> Option | None:
    option = fitting.fit(work, profile, room_on(kind, profile), kind, attempt)
    if option is None or option.need is None:
        return None
    alike = (other for other in kinds if not kind.gpu_class or other.gpu_class == kind.gpu_class)
    fits_all = all(room_on(other, profile) >= option.need.total for other in alike)
    can_share = ENGINES[profile.engine].memory.can_share(profile)
    # Whole, a GPU with unified memory would take the host's with it.
    if fits_all and not (kind.unified and can_share):
        return option
    if not can_share:
        return None
    share = fitting.nearly_all(kind)
    return fitting.fit(work, changed(profile, gpu_memory=share), share, kind, attempt)


def _splits(work: Workload, wish: Profile, kind: NodeKind) -> Iterator[Profile]:
    """The ways to lay the model out that the engine and the arguments allow, the fewest GPUs first."""
    for nodes in range(1, kind.connected + 1):
        profiles = (
            changed(wish, nodes=nodes, gpus=gpus, gpu_class=kind.gpu_class or None)
            for gpus in range(1, min(kind.per_node, _MAX_GPUS) + 1)
        )
        possible = [profile for profile in profiles if _can_split(work, profile)]
        # A further node is taken only when the GPUs of the others are used up.
        yield from possible if nodes == 1 else possible[-1:]


def _can_split(work: Workload, profile: Profile) -> bool:
    try:
        return ENGINES[profile.engine].memory.can_split(work.shape, profile)
    except BadInput:  # The parallel sizes in its arguments call for another number of GPUs.
        return False
