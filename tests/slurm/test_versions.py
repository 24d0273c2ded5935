import pytest

from llmgw.slurm import versions

RELEASES = ["20.02", "20.11", "21.08", "22.05", "23.02", "23.11", "24.05", "24.11", "25.05", "25.11", "26.05"]


@pytest.mark.parametrize(
    ("controller", "oldest"),
    [
        ("21.08", "20.02"),
        ("22.05", "20.11"),
        ("23.02", "21.08"),
        ("23.11", "22.05"),
        ("24.05", "23.02"),
        ("24.11", "23.02"),
        ("25.05", "23.11"),
        ("25.11", "24.05"),
        ("26.05", "24.11"),
    ],
)
def test_a_controller_takes_its_own_release_and_those_just_before_it(controller, oldest):
    taken = [each for each in RELEASES if not versions.mismatch(f"{each}.9", f"{controller}.0-0rc1")]
    assert taken == RELEASES[RELEASES.index(oldest) : RELEASES.index(controller) + 1]


def test_the_fix_depends_on_which_side_is_newer():
    assert versions.mismatch("24.11.5", "22.05.8") == (
        "it has Slurm 24.11.5 and the controller has 22.05.8, which works only with 20.11 to 22.05; "
        "install one of those there, or upgrade the controller's Slurm"
    )
    assert versions.mismatch("22.05.8", "24.11.5").endswith("or upgrade its operating system")


def test_a_version_that_cannot_be_read_keeps_no_machine_out():
    assert versions.mismatch("git", "24.11.5") is versions.mismatch("24.11.5", "") is None
