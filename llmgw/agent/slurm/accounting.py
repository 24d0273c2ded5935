"""What a site's settings need in Slurm's accounting database."""

from llmgw.host.programs import run
from llmgw.proto.slurm_site import Site
from llmgw.slurm.conf import ACCOUNT
from llmgw.util.errors import Refused

_AT_ONCE = 500


def _listed(*query: str) -> set[str]:
    return set(run("sacctmgr", "--noheader", "--parsable2", "show", *query).splitlines())


def _named(site: Site, *keys: str) -> set[str]:
    values = (each.options.get(key, "") for each in site.partitions for key in keys)
    return {name for value in values for name in value.lower().split(",")} - {""}


def check_names(site: Site) -> None:
    """slurmctld exits if a partition's QOS is not there, and ignores a name in a list that it does not know."""
    wanted = {
        "qos": _named(site, "QOS") | (_named(site, "AllowQos", "DenyQos") - {"all"}),
        "account": _named(site, "AllowAccounts", "DenyAccounts") - {"all", ACCOUNT},
    }
    for kind, names in wanted.items():
        field = "name" if kind == "qos" else "account"
        if names and (missing := sorted(names - _listed(kind, f"format={field}"))):
            raise Refused(
                f"{missing[0]} is not in Slurm's database; first run `sacctmgr add {kind} {missing[0]}`"
            )


def add_users(cluster: str, logins: list[str]) -> None:
    """Gives an association to each that has none, so a site may move people to accounts of its own."""
    where = f"cluster={cluster.lower()}"
    rows = [row.partition("|") for row in _listed("associations", where, "format=account,user")]
    if ACCOUNT not in {account for account, _, _ in rows}:
        run("sacctmgr", "--immediate", "add", "account", ACCOUNT, where)
    missing = sorted(set(logins) - {user for _, _, user in rows})
    for start in range(0, len(missing), _AT_ONCE):
        names = f"names={','.join(missing[start : start + _AT_ONCE])}"
        run("sacctmgr", "--immediate", "add", "user", names, f"account={ACCOUNT}", where, seconds=300)
