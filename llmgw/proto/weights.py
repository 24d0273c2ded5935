"""Where a model's weights come from, and what they were pinned to."""

import re
from typing import Literal, NamedTuple

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.files import Blob
from llmgw.proto.names import Sha256

Task = Literal["generate", "embed", "rerank"]
CodePart = Literal["config", "model", "tokenizer", "processor"]

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_HUB = re.compile(rf"({_PART}/{_PART})(?:@([A-Za-z0-9_][A-Za-z0-9_./-]*))?(?::({_PART}))?")
_FORMS = "hf:ORG/REPO[@REVISION][:QUANT], file:/path/on/the/server or shared:/path/that/nodes/see"


class Source(NamedTuple):
    """A model's `source`, split into its parts."""

    scheme: str
    location: str
    """A repository for `hf`, else an absolute path."""
    revision: str | None = None
    quant: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Source":
        scheme, _, rest = text.partition(":")
        if scheme == "hf" and ".." not in rest and (match := _HUB.fullmatch(rest)):
            return cls(scheme, match[1], match[2], match[3])
        if scheme in ("file", "shared") and rest.startswith("/") and rest.isprintable():
            return cls(scheme, rest)
        raise ValueError(f"{text!r} is not a source; write {_FORMS}")


class SourceFile(Message):
    """Pins one file of a source, by its digest or else by its size and time."""

    name: str
    size: int
    sha256: Sha256 | None = None
    git_sha1: str | None = None
    """What the Hub gives in place of a sha256 for small files."""
    mtime_ns: int | None = None
    """Pins a local file, which may be too large to hash while the operator waits."""
    misnamed: bool = False
    """It holds safetensors, and its name does not say so."""


class Shape(Message):
    """The figures that decide how much memory a model takes."""

    architecture: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    max_context: int
    value_size: int = 0
    """Of a value head, where that is not `head_size`."""
    latent_size: int = 0
    """With latent attention (MLA), the values that a layer keeps for a token, in place of keys and values."""
    layers_without_kv: int = 0
    window: int = 0
    window_layers: int = 0
    """Those known to keep only the last `window` tokens."""
    state_size: int = 0
    """Bytes that the recurrent layers keep for one request, however long it is."""
    feed_forward: int = 0
    expert_width: int = 0
    """Where that is not `feed_forward`."""
    experts_used: int = 0
    causal: bool = True
    """An encoder, which is not, has no KV cache."""
    quantization: str = ""
    """How the checkpoint is quantised, in lower case, such as fp8, awq or nvfp4."""
    accepted_context: int = 0
    """The most that vLLM and SGLang accept, where that is less than `max_context`."""
    window_kv_heads: int = 0
    """Of a sliding layer, where that is not `kv_heads`."""
    window_head_size: int = 0
    """Of a sliding layer, where that is not `head_size`."""
    index_size: int = 0
    """With sparse attention, the 16-bit values that a layer keeps for a token in order to find it again."""
    compressor_size: int = 0
    """With a compressed cache, the bytes that all layers keep for a token until it has been compressed."""
    parameters: int = 0
    """About how many the language model has."""
    expert_parameters: int = 0
    """Those of `parameters` that are in routed experts."""
    draft_layers: int = 0
    """Layers beyond `layers` that the checkpoint may hold for speculative decoding."""
    replicated_size: int = 0
    """Bytes of weights that tensor parallelism does not divide."""
    rotary_size: int = 0
    """Bytes of the table of positions that vLLM and SGLang compute for the whole of `max_context`."""
    block_size: int = 0
    """How many quantised values share a scale. A matrix can be cut only between such blocks."""
    tensor_divisor: int = 0
    """A number that the tensor-parallel size must divide, beside the heads and widths above."""
    encoder: bool = False
    """Whether it has an encoder for images or sound."""


class Adapter(Message):
    """A LoRA adapter's source as it was at `apply`."""

    source: str
    format: Literal["gguf", "safetensors"]
    files: list[SourceFile]
    """Empty for a `shared:` path that the server cannot see."""
    rank: int
    architecture: str = ""
    """Of the base model, as GGUF names it. This and the sizes are empty where the adapter does not tell."""
    hidden_size: int = 0
    key_size: int = 0
    """Of all key heads together."""
    feed_forward: int = 0
    layers: int = 0
    """The number of the last layer that it changes, counted from 1."""
    every_layer: bool = False
    features: list[str] = Field(default_factory=list)
    """Its settings that go beyond plain LoRA, such as use_dora."""
    convertible: bool = False
    """Whether llmgw can make GGUF of this PEFT adapter, given a Llama model."""


class OwnCode(Message):
    """The Python code that a checkpoint offers. An engine needs it only for the parts that it does not know."""

    model_type: str
    parts: dict[CodePart, str]
    """For each part that has code, the name that an engine would know it by: a model type or a class."""
    elsewhere: dict[CodePart, str] = Field(default_factory=dict)
    """For each part whose code is in another repository, that repository."""
    usual_vocabulary: bool = True
    """Whether it has a tokenizer file that Transformers reads without the code."""


class Selection(Message):
    """Which of a source's files to take, where it offers a choice."""

    gguf: bool = True
    """GGUF comes before safetensors."""
    mistral_format: bool = True
    """Mistral's own format comes before Transformers'."""
    code: bool = False


class Weights(Message):
    """A source as it was at `apply`. Equal values mean equal bytes."""

    source: str
    """For `hf:`, with the commit in place of a branch or tag."""
    format: Literal["gguf", "safetensors"]
    files: list[SourceFile] = Field(default_factory=list)
    """Empty for a `shared:` path that the server cannot see."""
    task: Task = "generate"
    shape: Shape | None = None
    served_size: int | None = None
    """Bytes that llama.cpp loads, after any conversion."""
    converted_to: str | None = None
    """The tensor type that safetensors are converted to, such as F16."""
    unconvertible: str | None = None
    """Why llama.cpp cannot have these safetensors."""
    checkpoint_size: int | None = None
    """Bytes that vLLM and SGLang load of safetensors."""
    classes: list[str] = Field(default_factory=list)
    """The `architectures` in config.json, such as Qwen3ForCausalLM. Engines choose their code by these."""
    chat_template: str | None = None
    mistral_format: bool = False
    """The files are Mistral's own: params.json and consolidated tensors."""
    projector: SourceFile | None = None
    """The file that lets a GGUF model see or hear. It is not among `files`."""
    adapters: dict[str, Adapter] = Field(default_factory=dict)
    """By the name that clients call each by."""
    own_code: OwnCode | None = None
    own_task: Task | None = None
    """What the weights say that they do, where the model's `task` says otherwise."""
    own_pooling: str | None = None
    """How the checkpoint's makers turn many tokens into one embedding, where they say: mean, cls or last."""
    pooling: str | None = None
    """How llama.cpp is to make one embedding of many tokens, where the file that it loads does not say."""

    @property
    def parts(self) -> list["Weights | Adapter"]:
        """The model and its adapters, which each have a source of their own."""
        return [self, *self.adapters.values()]

    @property
    def content(self) -> tuple[object, ...]:
        """What an engine loads and does with it, without what llmgw has read from those files."""
        return self.source, self.files, self.task, self.converted_to, self.projector, self.adapters


class ServedFiles(Message):
    """What a node loads: files from the cache, laid out under their names, or a path that it already sees."""

    entry: str
    """What the engine is given: the name of one of `blobs`, "." for their folder, or an absolute path."""
    blobs: list[Blob] = Field(default_factory=list)
    places: dict[str, str] = Field(default_factory=dict)
    """For each blob that belongs in a subfolder, by its name, its path."""
    shared_files: dict[str, int] = Field(default_factory=dict)
    """The size of each file that a shared folder must hold."""


class ServedWeights(ServedFiles):
    """A model's files, and those that an engine loads beside them."""

    projector: str | None = None
    """The name of one of `blobs`, or an absolute path."""
    adapters: dict[str, ServedFiles] = Field(default_factory=dict)

    @property
    def all_blobs(self) -> list[Blob]:
        return [blob for part in (self, *self.adapters.values()) for blob in part.blobs]
