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


def _where(cluster: str) -> str:
    return f"cluster={cluster.lower()}"


def associations(cluster: str) -> set[tuple[str, str]]:
    """Each is an account and a user. An account's own has an empty user."""
    rows = (row.partition("|") for row in _listed("associations", _where(cluster), "format=account,user"))
    return {(account, user) for account, _, user in rows}


def default_accounts() -> dict[str, str]:
    """By user."""
    rows = (row.partition("|") for row in _listed("users", "format=user,defaultaccount"))
    return {user: account for user, _, account in rows if account}


def _add(cluster: str, account: str, logins: set[str], known: set[tuple[str, str]]) -> None:
    where = _where(cluster)
    if (account, "") not in known:
        run("sacctmgr", "--immediate", "add", "account", account, where)
    missing = sorted(login for login in logins if (account, login) not in known)
    for start in range(0, len(missing), _AT_ONCE):
        names = f"names={','.join(missing[start : start + _AT_ONCE])}"
        run("sacctmgr", "--immediate", "add", "user", names, f"account={account}", where, seconds=300)


def add_users(cluster: str, logins: list[str]) -> None:
    """Gives an association to each that has none, so a site may move people to accounts of its own."""
    known = associations(cluster)
    _add(cluster, ACCOUNT, set(logins) - {user for _, user in known}, known)


def add_to_account(cluster: str, account: str, logins: set[str]) -> None:
    _add(cluster, account, logins, associations(cluster))


def remove_account(cluster: str, account: str) -> None:
    if _listed("associations", _where(cluster), f"account={account}", "format=account"):
        run("sacctmgr", "--immediate", "delete", "account", account, seconds=300)
