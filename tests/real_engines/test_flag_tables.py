"""`apply` checks `args` against tables that must be the engines' own."""

import pytest

from tests.support.real_engines import ENGINES, flags


@pytest.mark.real
@pytest.mark.parametrize("engine", [*ENGINES, pytest.param("llamacpp", marks=pytest.mark.vllm)])
def test_the_table_of_flags_is_that_of_the_default_version(engine):
    assert flags.file_of(engine).read_text() == flags.table_of(engine), f"run `python -m {flags.__name__}`"
