"""llama.cpp."""

from llmgw.engines import free_memory
from llmgw.engines.llamacpp import architectures, builds, command, failures, memory, parsers
from llmgw.engines.protocol import Engine
from llmgw.proto.routes import Dialect

ENGINE = Engine(
    name="llamacpp",
    title="llama.cpp",
    format="gguf",
    architectures=architectures,
    builds=builds,
    command=command,
    memory=memory,
    free_memory=free_memory,
    parsers=parsers,
    failures=failures,
    dialect=Dialect(
        timings_per_chunk=True,
        # It goes on from a last message of the assistant's without being told to.
        continues_with=(),
        repeats_prefill=True,
        fetches_media=True,
        adapter_by="number",
        tokenizes_chats="rendered",
    ),
)
