"""From a model's entry to the files that nodes load. Runs on the server."""

from concurrent.futures import ThreadPoolExecutor

from llmgw.artifacts import pins, suitability
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.layout import FileSet
from llmgw.artifacts.weights_fetch import fetch
from llmgw.engines.registry import ENGINES
from llmgw.engines.spec_flags import flags_of
from llmgw.proto.errors import LlmgwError, Refused
from llmgw.proto.files import OnTransfer
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Adapter, Selection, ServedFiles, ServedWeights, Weights


def pin(cache: Cache, source: str) -> Weights:
    """Fixes which bytes `source` means, and refuses it if it cannot be served. Downloads no weights."""
    return pins.pin(cache, Weights, source, Selection())


def pin_model(cache: Cache, spec: ModelSpec) -> Weights:
    """Pins the files that a model's entry calls for, and refuses a task or an adapter that does not suit them."""
    assert spec.source is not None, "only a model with a source has weights"
    selection = _selection(spec)
    weights = suitability.with_task(pins.pin(cache, Weights, spec.source, selection), spec)
    if weights.task != "generate" or flags_of(spec).keys() & {"--no-mmproj", "--mmproj", "-mm"}:
        weights = weights.model_copy(update={"projector": None})
    like_the_base = Selection(gguf=weights.format == "gguf" or bool(pins.parse(spec.source).quant))

    def pin_adapter(name: str) -> Adapter:
        try:
            return pins.pin(cache, Adapter, spec.adapters[name], like_the_base)
        except LlmgwError as error:
            raise type(error)(f"the adapter {name}: {error}") from None

    with ThreadPoolExecutor(4) as pool:
        adapters = dict(zip(spec.adapters, pool.map(pin_adapter, spec.adapters), strict=True))
    return suitability.with_adapters(weights, adapters)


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


def prepare(
    cache: Cache, weights: Weights, on_transfer: OnTransfer, engine: str = "llamacpp"
) -> ServedWeights:
    """Brings the pinned files into the cache: as GGUF for llama.cpp, and as they are for the others."""
    as_gguf = ENGINES[engine].format == "gguf"
    if as_gguf and weights.unconvertible:
        raise Refused(weights.unconvertible)
    for part in weights.parts:
        if part.format == "gguf" and not as_gguf:
            raise Refused(f"{part.source} is GGUF, which llmgw serves only with llama.cpp")
    converted_to = weights.converted_to if as_gguf else None
    files = FileSet.of(weights).model_copy(update={"converted_to": converted_to})
    served = ServedWeights(**dict(fetch(cache, files, on_transfer)))
    if weights.projector:
        projector = fetch(cache, files.model_copy(update={"files": [weights.projector]}), on_transfer)
        served = _with_projector(served, projector)
    adapters = {
        name: fetch(cache, _adapter_files(adapter, weights, as_gguf=as_gguf), on_transfer)
        for name, adapter in weights.adapters.items()
    }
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
    if as_gguf and adapter.format == "safetensors":
        assert base.shape is not None, "an adapter is converted only for a base that is known"
        return files.model_copy(update={"converted_to": "F32", "base_head_size": base.shape.head_size})
    return files
