"""What of a model only an admin may write, because it reaches beyond serving the model.

Arguments, variables and a repository's own code can make an engine run anything, a path reads any file of the
server or the nodes, and an endpoint makes the gateway call any address. An operator may still apply such a model
with those parts as they are.
"""

from collections.abc import Callable

from sqlalchemy import Connection

from llmgw.engines import checks
from llmgw.proto.accounts import Caller
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.views import ApplyRequest
from llmgw.proto.weights import Source
from llmgw.store import models as stored


def _arguments(spec: ModelSpec) -> set[tuple[str, ...]]:
    """Each engine's whole list."""
    profiles = spec.profiles or [Profile(engine=spec.engine or "llamacpp")]
    return {(each.engine, *spec.args, *each.args) for each in profiles if spec.args or each.args}


def _is_local(source: str) -> bool:
    return Source.parse(source).scheme != "hf"


def _reserved(spec: ModelSpec, earlier: ModelSpec | None) -> str | None:
    same_source = earlier is not None and earlier.source == spec.source
    if spec.source and _is_local(spec.source) and not same_source:
        return "a `file:` or `shared:` source"
    if any(map(_is_local, set(spec.adapters.values()) - set(earlier.adapters.values() if earlier else ()))):
        return "an adapter with a `file:` or `shared:` source"
    if spec.trust_remote_code and not (earlier and earlier.trust_remote_code and same_source):
        return "`trust_remote_code`, or changing the source of a model that has it,"
    if spec.env and not (earlier and same_source and spec.env == earlier.env):
        return "setting `env`, or changing the source of a model that has it,"
    # With the source: `--trust-remote-code` was allowed for one repository, not for any.
    if _arguments(spec) - (_arguments(earlier) if earlier and same_source else set()):
        return "giving an engine `args`, or changing the source of a model that has them,"
    if spec.endpoints and not (
        earlier
        and set(spec.endpoints) <= set(earlier.endpoints)
        and (spec.api_key, spec.upstream_model) == (earlier.api_key, earlier.upstream_model)
    ):
        return "setting `endpoints`, `api_key` or `upstream_model`"
    return None


def check(db: Connection, caller: Caller, request: ApplyRequest) -> None:
    known = stored.specs(db)
    for spec in request.models:
        earlier = known.get(spec.name)
        if what := _reserved(checks.tidied(spec), checks.tidied(earlier) if earlier else None):
            caller.require("admin", f"model {spec.name}: {what}")


def guard_of_new_code(caller: Caller) -> Callable[[str], None]:
    """It is called with the name of a model whose repository has other code than when it was last applied."""
    return lambda model: caller.require(
        "admin", f"model {model}: its code has changed since an admin trusted it, so applying it"
    )
