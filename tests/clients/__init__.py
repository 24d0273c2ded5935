"""Real clients against real engines, with nothing changed but their base URL and key.

An engine is slow to start, so these tests are classes that a file in tests/real_engines inherits, next to
the models that it serves anyway. `suites` has them by the models that they need.
"""

import pytest

_WITH_TESTS = (
    "coding_agents",
    "frameworks",
    "limits",
    "official",
    "open_webui",
    "prompts",
    "schema",
    "structured",
)
pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in _WITH_TESTS))
