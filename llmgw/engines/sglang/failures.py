"""Why SGLang fails, by the words in its log."""

from llmgw.engines.failures import OF_TORCH

KNOWN = OF_TORCH
