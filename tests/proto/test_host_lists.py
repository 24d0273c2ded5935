import pytest

from llmgw.util.errors import BadInput
from llmgw.util.host_lists import expand


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[08-11]", "gpu08 gpu09 gpu10 gpu11"),
        ("gpu[9-10,3],head", "gpu9 gpu10 gpu3 head"),
        ("r[1-2]n[1-2].ib", "r1n1.ib r1n2.ib r2n1.ib r2n2.ib"),
        (" a, b\tgpu[1, 2]\r\na,", "a b gpu1 gpu2"),
        ("", ""),
    ],
)
def test_a_host_list_gives_each_name_once_and_in_order(text, names):
    assert expand(text) == names.split()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpu[1-4", "no partner"),
        ("gpu1]", "no partner"),
        ("gpu[[1]]", "no partner"),
        ("gpu[]", "not a host list"),
        ("gpu[4-1]", "rising"),
        ("gpu[a-c]", "numbers"),
        ("gpu[0-999999999999]", "more than 10,000"),
        ("a[1-9999]b[1-9999]c[1-9999]", "more than 10,000"),
        ("a[1-9999],b[1-9999]", "more than 10,000"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(BadInput, match=cause):
        expand(text)
