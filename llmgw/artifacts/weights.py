"""From a model's entry to the files that nodes load. Runs on the server."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llmgw.artifacts import pins, suitability
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.layout import FileSet
from llmgw.artifacts.weights_fetch import Check, blobs_of, fetch
from llmgw.engines.arguments import flags_of
from llmgw.engines.registry import ENGINES
from llmgw.proto.files import OnTransfer
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Adapter, Selection, ServedFiles, ServedWeights, Weights
from llmgw.util.errors import LlmgwError, NotFound, Refused

_Pin = TypeVar("_Pin", Weights, Adapter)


def pin(cache: Cache, source: str) -> Weights:
    """Fixes which bytes `source` means, and refuses it if it cannot be served. Downloads no weights."""
    return pins.pin(cache, Weights, source, Selection())


def pin_model(
    cache: Cache,
    spec: ModelSpec,
    warn: Callable[[str], None] = pins.log.warning,
    applied: Callable[[], Iterable[Weights]] = tuple,
) -> Weights:
    """Pins the files that a model's entry calls for, and refuses a task or an adapter that does not suit them.

    `applied` gives earlier pins, the latest first. One of them stands in for a `file:` source that is gone.
    """
    assert spec.source is not None, "only a model with a source has weights"

    def pin_part(kind: type[_Pin], source: str, selection: Selection) -> _Pin:
        try:
            return pins.pin(cache, kind, source, selection, warn)
        except NotFound:
            for copied in _copied(cache, source, applied()) if source.startswith("file:") else ():
                if isinstance(copied, kind):
                    warn(
                        f"{source} is gone, so the copy that llmgw made of it is served. No backup holds that copy."
                    )
                    return copied
            raise

    weights = suitability.with_task(pin_part(Weights, spec.source, _selection(spec)), spec)
    if weights.task != "generate" or flags_of(spec).keys() & {"--no-mmproj", "--mmproj", "-mm"}:
        weights = weights.model_copy(update={"projector": None})
    like_the_base = Selection(gguf=weights.format == "gguf" or bool(pins.parse(spec.source).quant))

    def pin_adapter(name: str) -> Adapter:
        try:
            return pin_part(Adapter, spec.adapters[name], like_the_base)
        except LlmgwError as error:
            raise type(error)(f"the adapter {name}: {error}") from None

    with ThreadPoolExecutor(4) as pool:
        adapters = dict(zip(spec.adapters, pool.map(pin_adapter, spec.adapters), strict=True))
    return suitability.with_adapters(weights, adapters)


def _copied(cache: Cache, source: str, applied: Iterable[Weights]) -> Iterator[Weights | Adapter]:
    """The earlier pins of this source of which a copy was made."""
    for weights in applied:
        sets = [files for each in engines_for(weights) for files in file_sets(weights, each)]
        if not any(files.source == source and blobs_of(cache, files) for files in sets):
            continue
        if weights.source == source:
            # As it was before the model's entry gave it a task and adapters.
            task = weights.own_task or weights.task
            yield weights.model_copy(update={"task": task, "own_task": None, "adapters": {}})
        yield from (adapter for adapter in weights.adapters.values() if adapter.source == source)


def _selection(spec: ModelSpec) -> Selection:
    engines = {spec.engine} if spec.engine else {profile.engine for profile in spec.profiles}
    formats = {
        flags_of(spec).get(flag, "auto") for flag in ("--config-format", "--load-format", "--tokenizer-mode")
    }
    # PEFT names tensors as Transformers does, and those flags are how vLLM is told to use Transformers' files.
    for_transformers = spec.adapters or formats - {"mistral", "auto"}
    return Selection(
        gguf=not engines or any(ENGINES[engine].format == "gguf" for engine in engines),
        mistral_format=engines <= {"vllm"} and not for_transformers,
        code=spec.trust_remote_code,
    )


def engines_for(weights: Weights) -> list[str]:
    """One engine for each form in which the weights can be fetched."""
    one_of_each = {engine.format: name for name, engine in ENGINES.items()}
    if weights.format == "gguf":
        return [one_of_each["gguf"]]
    return [name for form, name in one_of_each.items() if form != "gguf" or weights.converted_to]


def file_sets(weights: Weights, engine: str) -> list[FileSet]:
    """The model's own files, then its projector if it has one, and then each adapter's files."""
    as_gguf = ENGINES[engine].format == "gguf"
    own = FileSet.of(weights)
    if as_gguf and weights.converted_to:
        own = own.model_copy(
            update={"converted_to": weights.converted_to, "converted_size": weights.served_size}
        )
    projector = [own.model_copy(update={"files": [weights.projector]})] if weights.projector else []
    adapters = [_adapter_files(adapter, weights, as_gguf=as_gguf) for adapter in weights.adapters.values()]
    return [own, *projector, *adapters]


def prepare(
    cache: Cache, weights: Weights, on_transfer: OnTransfer, engine: str = "llamacpp", check: Check = "digest"
) -> ServedWeights:
    """Brings the pinned files into the cache: as GGUF for llama.cpp, and as they are for the others."""
    as_gguf = ENGINES[engine].format == "gguf"
    if as_gguf and weights.unconvertible:
        raise Refused(weights.unconvertible)
    for part in weights.parts:
        if part.format == "gguf" and not as_gguf:
            raise Refused(f"{part.source} is GGUF, which llmgw serves only with llama.cpp")
    own, *others = (fetch(cache, files, on_transfer, check) for files in file_sets(weights, engine))
    served = ServedWeights(**dict(own))
    if weights.projector:
        served = _with_projector(served, others.pop(0))
    adapters = dict(zip(weights.adapters, others, strict=True))
    return served.model_copy(update={"adapters": adapters})


def _with_projector(served: ServedWeights, projector: ServedFiles) -> ServedWeights:
    if not projector.blobs:
        return served.model_copy(update={"projector": projector.entry})
    # In a folder of its own, it may have had the model's name.
    (blob,) = projector.blobs
    blob = blob.model_copy(update={"name": f"projector-{blob.sha256[:12]}.gguf"})
    return served.model_copy(update={"projector": blob.name, "blobs": [*served.blobs, blob]})


def _adapter_files(adapter: Adapter, base: Weights, *, as_gguf: bool) -> FileSet:
    files = FileSet.of(adapter)
    # `apply` refuses to have an adapter converted for a base whose shape is unknown.
    if as_gguf and adapter.format == "safetensors" and base.shape:
        return files.model_copy(update={"converted_to": "F32", "base_head_size": base.shape.head_size})
    return files
