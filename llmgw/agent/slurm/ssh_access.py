"""Accounts' ssh keys. They lie outside the homes, which users control and which may not be mounted."""

import shutil
from pathlib import Path

from llmgw.agent.slurm import owned, patience, public_files
from llmgw.proto.slurm_node import UnixUser
from llmgw.util.errors import Unavailable
from llmgw.util.files import private_dir

GROUP = "llmgw-accounts"
KEYS = Path("/etc/ssh/llmgw_keys")
DROP_IN = Path("/etc/ssh/sshd_config.d/50-llmgw-accounts.conf")


def converge(users: list[UnixUser], state: Path) -> list[str]:
    _write_keys(users)
    if not users:
        return []
    if not (sshd := shutil.which("sshd", path="/usr/local/sbin:/usr/sbin:/sbin")):
        return ["accounts cannot log in here, because sshd is not installed"]
    try:
        return _configure(sshd, users[0].login, private_dir(state) / "sshd-loaded")
    except Unavailable as error:
        # A note, because jobs need the users and not their keys.
        return [f"accounts' ssh keys may not work here: {error}"]


def _write_keys(users: list[UnixUser]) -> None:
    wanted = {user.login: "".join(f"{key}\n" for key in user.ssh_keys) for user in users if user.ssh_keys}
    if wanted:
        owned.folder(KEYS)
    for path in KEYS.glob("*"):
        if path.name not in wanted:
            path.unlink()
    for login, text in wanted.items():
        if not public_files.holds(KEYS / login, text):
            # Without fsync, which hundreds of users would wait for. The run after a reboot mends a lost file.
            fresh = KEYS / ".new"
            fresh.write_text(text, encoding="utf-8")
            fresh.chmod(0o644)
            fresh.replace(KEYS / login)


def _key_files(sshd: str, *match: str) -> str:
    settings = patience.run(sshd, "-T", *match, fix="correct sshd's configuration", seconds=20)
    values = dict(line.partition(" ")[::2] for line in settings.splitlines())
    return values.get("authorizedkeysfile", "")


def _configure(sshd: str, sample: str, loaded: Path) -> list[str]:
    # Debian's sshd checks for this folder, which exists only while it runs.
    owned.folder(Path("/run/sshd"))
    connection = "host=localhost,addr=127.0.0.1"
    sites = _key_files(sshd, "-C", f"user={GROUP},{connection}")
    setting = f"AuthorizedKeysFile {KEYS}/%u {'' if sites == 'none' else sites}".strip()
    text = f"{public_files.HEADER}Match Group {GROUP}\n    {setting}\nMatch all\n"
    public_files.put(DROP_IN, text)
    try:
        effective = _key_files(sshd, "-C", f"user={sample},{connection}")
    except Unavailable:
        # An sshd that cannot read its configuration would not come back from its next restart.
        DROP_IN.unlink()
        raise
    if f"{KEYS}/%u" not in effective.split():
        return [
            f"accounts' ssh keys do not work here, because sshd does not heed {DROP_IN}; add its lines to the "
            "end of /etc/ssh/sshd_config, and reload sshd"
        ]
    if not public_files.holds(loaded, text):
        _reload()
        loaded.write_text(text)
    return []


def _reload() -> None:
    # Patterns match only what is loaded, and distributions differ in the name.
    patience.run("systemctl", "try-reload-or-restart", "ss[h].service", "ssh[d].service", fix="reload sshd")


def remove() -> None:
    shutil.rmtree(KEYS, ignore_errors=True)
    if DROP_IN.exists():
        DROP_IN.unlink()
        _reload()
