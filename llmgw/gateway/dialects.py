"""An engine's dialect, in the form that the request path reads quickly."""

from typing import Any

import msgspec

from llmgw.proto import routes


class Dialect:
    """Says how one engine's API differs from the usual. `routes.Dialect` explains the fields."""

    __slots__ = (
        "adapter_by",
        "cache_gauge",
        "completion_tokens",
        "continues_with",
        "counting",
        "counting_tail",
        "fetches_media",
        "repeats_prefill",
        "tokenizes_chats",
        "trims_prefill",
        "usage_per_chunk",
    )

    def __init__(self, declared: routes.Dialect) -> None:
        self.usage_per_chunk = declared.usage_per_chunk
        self.continues_with = None if declared.continues_with is None else dict(declared.continues_with)
        self.trims_prefill = declared.trims_prefill
        self.completion_tokens = declared.completion_tokens
        self.fetches_media = declared.fetches_media
        self.tokenizes_chats = declared.tokenizes_chats
        self.repeats_prefill = declared.repeats_prefill
        self.adapter_by = declared.adapter_by
        self.cache_gauge = declared.cache_gauge
        self.counting: dict[str, Any] = {"stream_options": {"include_usage": True}}
        """The fields that make a stream give its counts, in every chunk if it can: a cut stream has no last one."""
        if declared.usage_per_chunk:
            self.counting["stream_options"]["continuous_usage_stats"] = True
        if declared.timings_per_chunk:
            self.counting["timings_per_token"] = True
        self.counting_tail = b"," + msgspec.json.encode(self.counting)[1:]
        """The same, to put in place of a body's closing brace."""

    def choose_adapter(
        self, model: str, adapter: str | None, loaded: tuple[str, ...]
    ) -> tuple[str, dict[str, Any]]:
        """The request's `model` and other fields, for one of the `loaded` adapters or for none of them."""
        if self.adapter_by == "number":
            # Only a request that has `lora` makes the engine drop a prompt that another adapter computed.
            scales = [{"id": number, "scale": float(name == adapter)} for number, name in enumerate(loaded)]
            return model, {"lora": scales, "cache_prompt": True}
        if adapter is None:
            return model, {}
        if self.adapter_by == "suffix":
            return f"{model}:adapter{loaded.index(adapter)}", {}
        return adapter, {}


UNKNOWN = Dialect(routes.Dialect())
