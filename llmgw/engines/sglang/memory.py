"""How much memory a model takes in SGLang, which is counted as for vLLM."""

from llmgw.engines.vllm.memory import need

__all__ = ["need"]
