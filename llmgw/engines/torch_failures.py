"""The failures that engines built on PyTorch, Transformers and FlashInfer have in common."""

from llmgw.engines import failures
from llmgw.engines.failures import KnownFailure

_SIZE = r"[\d.]+ (?:[KMG]iB|bytes)"
_DOCTOR = "`llmgw doctor` on the node says more"
OWN_CODE = "set `trust_remote_code: true` on the model, if you trust the repository's Python files"

_OF_THE_MODEL = (
    KnownFailure(r"unrecognized arguments: (--?[\w.-]+)", failures.CORRECT_ARGS, "model", r"unknown flag \1"),
    KnownFailure(
        r"^unrecognized arguments", failures.CORRECT_ARGS, "model", "an argument belongs to no flag"
    ),
    KnownFailure(
        r"^ambiguous option: (--[\w-]+)", failures.CORRECT_ARGS, "model", r"the flag \1 is ambiguous"
    ),
    KnownFailure(
        r"^argument --(tool|reasoning)(?:-call)?-parser: invalid choice",
        "correct `tool_parser` or `reasoning_parser`, or set it to `none`",
        "model",
        r"the engine has no such \1 parser",
    ),
    KnownFailure(
        r"^argument (-[\w/.-]+): (invalid \w+(?: value)?|expected [a-z ]*arguments?|not allowed with argument [\w/-]+)",
        failures.CORRECT_ARGS,
        "model",
    ),
    KnownFailure(r"^argument (-[\w/.-]+): ", failures.CORRECT_ARGS, "model", r"\1 does not take that value"),
    KnownFailure(
        r"contains custom code which must be executed|consider setting `trust_remote_code=True`",
        OWN_CODE,
        "model",
        "the model needs its own code",
    ),
    KnownFailure(
        r"has model type `([\w.-]+)` but Transformers does not recognize this architecture",
        failures.NEWER_ENGINE,
        "model",
        r"this version of the engine does not know the model type \1",
    ),
    KnownFailure(r"Model architectures \[[^\]]*\] are not supported for now", failures.NEWER_ENGINE, "model"),
    KnownFailure(
        r"Unknown quantization method",
        f"correct --quantization if it is in `args`; otherwise {failures.NEWER_ENGINE}",
        "model",
    ),
)

_OF_THE_NODE = (
    KnownFailure(
        r"The quantization method [\w +-]+ is not supported for the current GPU\. "
        r"Minimum capability: \d+\. Current capability: \d+",
        failures.OTHER_GPU,
        "node",
    ),
    KnownFailure(r"no kernel image is available for execution on the device", failures.OTHER_GPU, "node"),
    KnownFailure(
        r"(?:Error 802: )?system not yet initialized",
        f"start NVIDIA's Fabric Manager, of exactly the driver's version; {_DOCTOR}",
        "node",
        "CUDA error 802: system not yet initialized",
    ),
    KnownFailure(
        r"The NVIDIA driver on your system is too old \(found version \d+\)"
        r"|CUDA driver version is insufficient for CUDA runtime version"
        r"|PTX was compiled with an unsupported toolchain",
        f"upgrade the NVIDIA driver; {_DOCTOR}",
        "node",
    ),
    KnownFailure(
        r"No CUDA GPUs are available|Found no NVIDIA driver on your system|Failed to infer device type"
        r"|unsupported display driver / cuda driver combination",
        f"check that the driver works and that `engine_user` may open /dev/nvidia*; {_DOCTOR}",
        "node",
    ),
    KnownFailure(r"CUDA-capable device\(s\) is/are busy or unavailable", failures.FREE_THE_GPU, "node"),
    KnownFailure(
        r"Failed to find C compiler|No working C\+\+ compiler",
        "it compiles GPU kernels as it starts; install a C compiler on the node (build-essential, or gcc-c++)",
        "node",
    ),
    KnownFailure(
        r"Python\.h: No such file",
        "its Python lacks the header files; install python3-dev on the node",
        "node",
    ),
    KnownFailure(
        r"Could not find nvcc",
        "it compiles GPU kernels as it starts; install the CUDA toolkit at /usr/local/cuda on the node",
        "node",
    ),
    KnownFailure(
        r"Error while deserializing header: [\w ,]+",
        failures.SOUND_WEIGHTS,
        "node",
        r"the weights are damaged (\g<0>)",
    ),
    KnownFailure(r"No space left on device", "free space in the node's `data_dir` and in /dev/shm", "node"),
    KnownFailure(
        rf"CUDA out of memory\. Tried to allocate {_SIZE}"
        rf"(?:\. GPU \d+ has a total capacity of {_SIZE} of which {_SIZE} is free)?|CUDA error: out of memory",
        failures.MORE_MEMORY,
        "node",
        while_serving=True,
    ),
    KnownFailure(
        r"can't allocate memory: you tried to allocate \d+ bytes",
        failures.MORE_HOST_MEMORY,
        "node",
        while_serving=True,
    ),
)

_OF_THE_MOMENT = (
    KnownFailure(
        r"Connection (?:closed|reset) by peer|remote process exit(?:ed|ing)|Failed to recv, got 0 bytes"
        r"|waiting for clients\. \d+/\d+ clients joined|The client socket has timed out"
        r"|Watchdog caught collective operation timeout",
        "look for the cause on the other ranks, and check the network between their nodes",
        "peer",
        r"it lost another rank (\g<0>)",
        while_serving=True,
    ),
    KnownFailure(
        r"NCCL error.{0,200}?(unhandled (?:system|cuda) error|internal error|invalid usage)",
        f"set `env: {{NCCL_DEBUG: INFO}}` to have the log say why; {_DOCTOR}",
        "transient",
        r"NCCL error: \1",
        while_serving=True,
    ),
    KnownFailure(
        r"CUDA error: (?:an illegal memory access was encountered|uncorrectable (?:ECC|NVLink) error"
        r"|unspecified launch failure|device-side assert triggered)",
        failures.CHECK_THE_GPU,
        "transient",
        while_serving=True,
    ),
)

KNOWN = _OF_THE_MODEL + _OF_THE_NODE + _OF_THE_MOMENT
