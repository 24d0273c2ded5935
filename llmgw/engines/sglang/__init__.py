"""SGLang."""

from llmgw.engines import free_memory
from llmgw.engines.protocol import Engine
from llmgw.engines.sglang import architectures, builds, command, failures, memory, parsers
from llmgw.proto.routes import Dialect

ENGINE = Engine(
    name="sglang",
    title="SGLang",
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
        # Without it, SGLang would take the message for the user's.
        continues_with=(("continue_final_message", True),),
        completion_tokens=16,
        adapter_by="suffix",
        cache_gauge="sglang:token_usage",
    ),
    # Not the default: it is slower, and gives every request without a seed the same one.
    seed_flags=("--enable-deterministic-inference", "--rl-on-policy-target"),
)
