"""Sizes a profile that has no GPU for the memory of the fleet's hosts."""

from collections.abc import Sequence

from llmgw.engines import fitting
from llmgw.engines.fitting import GOOD_CONTEXT, SHORT_CONTEXT, Option, changed
from llmgw.engines.memory import GIB, Workload
from llmgw.proto.models import Profile

CPU_LIMIT = 4 * GIB
"""With GPUs in the fleet, larger weights wait for one. On a CPU they would look healthy and crawl."""


def on_cpu(work: Workload, wish: Profile, hosts: Sequence[int]) -> list[Option]:
    """The longest context first. The shorter ones are for smaller hosts, and for those that others have filled."""
    if wish.memory is not None:
        longest = fitting.longest(work, wish, wish.memory, None)
        return [fitting.unfitted(work, wish, longest or SHORT_CONTEXT)]
    options = [fitting.unfitted(work, wish, tokens) for tokens in _contexts(work, wish, hosts)]
    least = options[-1].need
    if hosts and least and least.total > hosts[0]:
        # Some of the host is always the system's.
        options = [fitting.best_fit(work, wish, hosts[0] * 9 // 10, None) or options[-1]]
    return fitting.distinct([_reserving(option) for option in options])


def _contexts(work: Workload, wish: Profile, hosts: Sequence[int]) -> list[int]:
    """No context takes a model past half of a host, except the shortest."""
    if wish.context:
        return [wish.context]
    fitted = [fitting.longest(work, wish, host // 2, None) for host in (*hosts[:1], *hosts[-1:])]
    first = max(fitted, default=GOOD_CONTEXT)
    contexts = {
        tokens for tokens in (*fitted, GOOD_CONTEXT, GOOD_CONTEXT // 2) if SHORT_CONTEXT < tokens <= first
    }
    return sorted({*contexts, SHORT_CONTEXT}, reverse=True)


def _reserving(option: Option) -> Option:
    if option.need is None:
        return option
    return option._replace(profile=changed(option.profile, memory=option.need.total))
