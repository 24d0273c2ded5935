"""Checks a model's `task` and `adapters` against its weights, whichever engine will run it."""

from llmgw.engines.arguments import flags_of
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Adapter, Shape, Weights
from llmgw.util.errors import BadInput, Refused

_WITHOUT_SCORES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ForMaskedLM")
_UNIFORM = ("llama", "mistral", "qwen2", "qwen3")
"""Architectures whose layers are all alike, so that the shape gives the size of every matrix."""


def with_task(weights: Weights, spec: ModelSpec) -> Weights:
    if spec.task is None or spec.task == weights.task:
        return weights
    # Nothing is known of a shared file that the server cannot see.
    if weights.files and (why := _cannot_do(weights, spec)):
        raise BadInput(f"`task` is {spec.task}, but {why}")
    weights = weights.model_copy(update={"task": spec.task, "own_task": weights.task})
    if spec.task == "rerank" and weights.converted_to:
        why = "llama.cpp cannot give this model a scoring head; write `engine: vllm`"
        return weights.model_copy(update={"unconvertible": why})
    return weights


def _cannot_do(weights: Weights, spec: ModelSpec) -> str | None:
    if weights.task == "rerank":
        return "the weights are a reranker's, which give only scores; remove `task`"
    if spec.task == "generate" and weights.shape and not weights.shape.causal:
        return "the weights are an encoder's, which cannot generate text; remove `task`"
    if spec.task != "rerank":
        return None
    if weights.format == "gguf":
        return (
            "the file has no scoring head (cls.output.weight); use a GGUF build that was made for reranking"
        )
    headless = weights.task == "embed" or any(name.endswith(_WITHOUT_SCORES) for name in weights.classes)
    if headless and not flags_of(spec).keys() & {"--hf-overrides", "--json-model-override-args"}:
        return (
            "the weights have no scoring head; use a ForSequenceClassification build of the model, "
            "or have vLLM make one with --hf-overrides in `args`"
        )
    return None


def with_adapters(weights: Weights, adapters: dict[str, Adapter]) -> Weights:
    """Also rules out llama.cpp where it cannot be given one of the adapters."""
    if adapters and weights.task != "generate":
        raise BadInput(f"`adapters` are for models that generate text, and this one's task is {weights.task}")
    unconvertible = weights.unconvertible
    for name, adapter in adapters.items():
        if weights.shape and (why := _mismatch(adapter, weights.shape, weights)):
            raise BadInput(f"the adapter {name} was made for another model: {why}")
        if adapter.format == "gguf" and weights.unconvertible:
            raise Refused(f"the adapter {name} is GGUF, so the model must be GGUF too; or use its PEFT build")
        if adapter.format == "safetensors" and not _can_convert(adapter, weights):
            why = (
                f"llama.cpp needs the adapter {name} as GGUF, and llmgw converts only plain LoRA of a Llama "
                "model's layers; make one with llama.cpp's convert_lora_to_gguf.py"
            )
            if weights.format == "gguf":
                raise Refused(why)
            unconvertible = unconvertible or why
    return weights.model_copy(update={"adapters": adapters, "unconvertible": unconvertible})


def _can_convert(adapter: Adapter, base: Weights) -> bool:
    return adapter.convertible and base.shape is not None and base.shape.architecture == "llama"


def _mismatch(adapter: Adapter, shape: Shape, base: Weights) -> str | None:
    is_gguf = base.format == "gguf" or base.converted_to
    if adapter.architecture and is_gguf and adapter.architecture != shape.architecture:
        return f"its architecture is {adapter.architecture}, and the model's is {shape.architecture}"
    if adapter.layers > shape.layers or (adapter.every_layer and adapter.layers != shape.layers):
        return f"it has {adapter.layers} layers, and the model has {shape.layers}"
    sizes = {"hidden size": (adapter.hidden_size, shape.hidden_size)}
    if shape.architecture in _UNIFORM:
        sizes["width of keys and values"] = (adapter.key_size, shape.kv_heads * shape.head_size)
        sizes["feed-forward width"] = (adapter.feed_forward, shape.feed_forward)
    for what, (its, models) in sizes.items():
        if its and models and its != models:
            return f"its {what} is {its}, and the model's is {models}"
    return None
