import pytest

from llmgw.agent.slurm import output


@pytest.mark.parametrize("size", [2**10, 3 * 2**19], ids=["room for a copy", "no room"])
def test_a_jobs_next_run_cannot_erase_its_output(disk, size):
    (file := disk / "slurm-7.out").write_bytes(b"x" * size)
    output.keep([output.Run(7, 0, 0, "2030-01-02T03:04:05", frozenset([file]))], [])
    file.write_bytes(b"")
    assert (disk / "slurm-7.out.requeued-7-20300102T030405").read_bytes() == b"x" * size
