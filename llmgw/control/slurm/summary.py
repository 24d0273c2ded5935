"""How far Slurm is set up, in words."""

from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.util.readable import count, few


def describe(cluster: ClusterSnapshot) -> str:
    if cluster.leaving:
        return f"taking back {few(cluster.leaving, 5)}"
    parts = [_progress(cluster), *filter(None, [cluster.settings.site_refusal])]
    parts += [f"{id} cannot run jobs: {why}" for id, why in list(cluster.incompatible.items())[:5]]
    if cluster.settings.auto and (why := cluster.why_not_notice(cluster.settings.auto.notice)):
        parts.append(why)
    if cluster.unconfined_by:
        parts.append(describe_unconfined(cluster.unconfined_by))
    return "\n".join(parts)


def _progress(cluster: ClusterSnapshot) -> str:
    if proposal := cluster.settings.site_proposal:
        return f"Slurm is checking the site's settings on {few(proposal.checkers)}"
    if cluster.busy:
        doing = "setting up" if cluster.settings.controller and not cluster.settings.disabling else "removing"
        return "\n".join(
            [f"{doing} Slurm on {few(cluster.waited_for, 5) or 'its machines'}", *cluster.errors[:10]]
        )
    if cluster.settings.controller is None:
        return "Slurm is off"
    waiting = f"; waiting to hear from {few(cluster.waiting, 5)}" if cluster.waiting else ""
    if cluster.settings.containers and not cluster.settings.pyxis_loaded:
        waiting += "; containers are off until every machine has reported pyxis"
    if cluster.settings.users == "llmgw" and cluster.controller_is_closed:
        waiting += (
            f"\naccounts can log in to {cluster.settings.controller} only while it is lent, because it serves "
            "models; `llmgw ctl slurm users llmgw --controller-logins` lets them in at all times"
        )
    for id, why in list(cluster.key_waits_for.items())[:5]:
        waiting += f"\n{describe_key_wait(id, why)}"
    return f"Slurm is on, with {count(len(cluster.members), 'node')}{waiting}"


def describe_key_wait(id: str, why: str) -> str:
    return f"a machine has left with the munge key, whose change waits for {id}: {why}"


def describe_unconfined(ids: list[str]) -> str:
    return (
        "jobs are unconfined on every node, and can use each other's GPUs and memory, "
        f"because Slurm's cgroup plugins do not work on {few(ids, 5)}"
    )
