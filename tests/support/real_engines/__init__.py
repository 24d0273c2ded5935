"""The real vLLM and SGLang, on the CPU. An `engine` is "vllm" or "sglang". See docs/architecture.md."""

import pytest

ENGINES = [pytest.param("vllm", marks=pytest.mark.vllm), pytest.param("sglang", marks=pytest.mark.sglang)]
"""To parametrize a test with. The marks are what `make test-engines` selects by."""
