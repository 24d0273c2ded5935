"""vLLM."""

from llmgw.engines.protocol import Engine
from llmgw.engines.vllm import architectures, builds, command, failures, free_memory, memory, parsers
from llmgw.proto.routes import Dialect

ENGINE = Engine(
    name="vllm",
    title="vLLM",
    format="safetensors",
    architectures=architectures,
    builds=builds,
    command=command,
    memory=memory,
    free_memory=free_memory,
    parsers=parsers,
    failures=failures,
    dialect=Dialect(
        usage_per_chunk=True,
        # It refuses the first field without the second.
        continues_with=(("continue_final_message", True), ("add_generation_prompt", False)),
        trims_prefill=True,
        completion_tokens=16,
        tokenizes_chats="directly",
        cache_gauge="vllm:kv_cache_usage_perc",
    ),
)
