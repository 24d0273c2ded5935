"""Why llama.cpp fails, by the words in its log."""

from llmgw.engines.failures import KnownFailure

KNOWN: tuple[KnownFailure, ...] = ()
