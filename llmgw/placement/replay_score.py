"""What Slurm gains and inference loses by a replay's loans, minute by minute."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from math import ceil

from llmgw.placement.lending.need import gpus_needed
from llmgw.proto.fleet import Fleet
from llmgw.proto.models import ModelSpec
from llmgw.proto.slurm_auto import GpuSample, Loan, RecordedLoad, Replay

JOB_TIME = 3600


def score(
    fleet: Fleet,
    specs: Mapping[str, ModelSpec],
    load: RecordedLoad,
    loans: list[Loan],
    minutes: Sequence[tuple[Mapping[str, float], int]],
    notice: float,
    load_time: float,
) -> Replay:
    """`minutes` has each minute's load, and the GPUs that replicas had reserved."""
    seconds = load.times[-1] - load.times[0]
    sizes = {node.id: len(node.gpus) for node in fleet.nodes}
    total = sum(sizes.values())
    needed = [gpus_needed(fleet, specs, requests) for requests, _ in minutes]
    lent = _gpus_away(loans, sizes, len(minutes), notice)
    # A node is of no use to inference until a replica could have loaded on it.
    away = _gpus_away(loans, sizes, len(minutes), notice + load_time)
    short = [max(need - (total - gone), 0) for need, gone in zip(needed, away, strict=True)]
    lengths = [(seconds if loan.recalled_at is None else loan.recalled_at) - loan.lent_at for loan in loans]
    return Replay(
        seconds=seconds,
        loans=loans,
        lent_gpu_hours=sum(sizes[loan.node] * each for loan, each in zip(loans, lengths, strict=True)) / 3600,
        job_hours=sum(int(length // JOB_TIME) for length in lengths),
        possible_job_hours=_possible_jobs(needed, sorted(size for size in sizes.values() if size)),
        requeues=sum(loan.recalled_at is not None for loan in loans),
        needed_gpu_hours=sum(needed) / 60,
        short_gpu_hours=sum(short) / 60,
        longest_shortage=60 * max(_runs([each > 0 for each in short]), default=0),
        samples=[
            GpuSample(
                at=load.times[0] + 60 * minute,
                total=total,
                serving=reserved,
                lent=lent[minute],
                needed=needed[minute],
                wanted=None,
            )
            for minute, (_, reserved) in enumerate(minutes)
        ],
    )


def _gpus_away(loans: list[Loan], sizes: Mapping[str, int], minutes: int, delay: float) -> list[int]:
    """In each minute. A node counts until `delay` after its recall, and once even if it is lent again by then."""
    away: Counter[int] = Counter()
    counted_until = dict.fromkeys(sizes, 0)
    for loan in loans:
        end = minutes if loan.recalled_at is None else ceil((loan.recalled_at + delay) / 60)
        for minute in range(max(ceil(loan.lent_at / 60), counted_until[loan.node]), end):
            away[minute] += sizes[loan.node]
        counted_until[loan.node] = end
    return [away[minute] for minute in range(minutes)]


def _runs(flags: Sequence[bool]) -> list[int]:
    """The lengths of the stretches in which the flag is set."""
    return [len(list(run)) for flag, run in groupby(flags) if flag]


def _possible_jobs(needed: Sequence[int], sizes: Sequence[int]) -> int:
    """If each node were lent in just those minutes in which the others cover the need, the smallest first."""
    jobs, left = 0, sum(sizes)
    for size in sizes:
        left -= size
        jobs += sum(run * 60 // JOB_TIME for run in _runs([need <= left for need in needed]))
    return jobs
