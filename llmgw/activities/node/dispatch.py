"""Takes all of a node's activities, from a server that may be a release ahead.

Left to Temporal, a name or an argument that this release does not know would be tried again for ever.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, get_type_hints

from pydantic import ValidationError
from temporalio import activity
from temporalio.common import RawValue

from llmgw.activities.support import activities_of, final
from llmgw.config.problems import explain
from llmgw.util.errors import Refused


def by_name(*holders: object) -> dict[str, Callable[..., Awaitable[Any]]]:
    return {getattr(each, "__temporal_activity_definition").name: each for each in activities_of(*holders)}


def argument_type(method: Callable[..., Any]) -> Any:
    return next(iter(get_type_hints(method).values()))


def dispatcher(node: str, release: str, *holders: object) -> Callable[[Sequence[RawValue]], Awaitable[Any]]:
    methods = by_name(*holders)
    types = {name: argument_type(method) for name, method in methods.items()}

    def behind(what: str) -> Exception:
        return final(Refused(f"{node} runs llmgw {release}, which {what}; run `llmgw node upgrade {node}`"))

    @activity.defn(dynamic=True)
    async def run(given: Sequence[RawValue]) -> Any:
        name = activity.info().activity_type
        if name not in methods:
            raise behind(f"does not know the step {name}")
        try:
            # Also in what people write, such as a profile: the server has refused their typos already.
            argument = types[name].model_validate_json(
                given[0].payload.data if given else b"", extra="ignore"
            )
        except ValidationError as error:
            raise behind(f"cannot read the step {name} ({explain(error)[:300]})") from None
        return await methods[name](argument)

    return run
