"""The node's half of `node add`. The server runs it over ssh, as root, from the release that it installed.

`python -m llmgw.activities.node.setup VERB ARGUMENT`, with JSON on standard input. Each verb is safe to repeat.
"""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llmgw.config import yamlfile
from llmgw.host import dial_back, exporter, systemd
from llmgw.host.doctor import examine
from llmgw.host.network import management_address
from llmgw.host.upgrade import unit
from llmgw.host.upgrade.releases import Releases
from llmgw.host.upgrade.trial import Trials
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.doctor import Expectations
from llmgw.proto.onboarding import AGENT_CONFIG, AGENT_UNIT, INSTALL_ROOT, UNINSTALL_UNIT, Setup
from llmgw.security import keys
from llmgw.security.credentials import Credentials
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.files import explain, private_dir, write_atomic


def _next_key(config: AgentConfig) -> Path:
    private_dir(config.data_dir)
    return private_dir(config.pki_dir) / "next.key"


def request(setup: Setup, _: str) -> str:
    """Makes a key, which stays here. The one in use is left alone until its successor has a certificate."""
    # An uninstall that was never finished would take the old key's revocation for its signal.
    with suppress(Refused):
        systemd.systemctl("stop", UNINSTALL_UNIT)
    key = keys.new_key()
    write_atomic(_next_key(setup.config), key)
    return keys.signing_request(key, setup.config.node)


def accept(setup: Setup, _: str) -> str:
    assert setup.certificates is not None
    key = _next_key(setup.config).read_bytes()
    holder = keys.Holder.of(setup.certificates.certificate.encode())
    if holder.fingerprint != keys.fingerprint(keys.load_key(key).public_key()):
        raise Refused("another `node add` is setting this machine up; try again when it has ended")
    Credentials(setup.config.pki_dir).save(setup.certificates, key)
    _next_key(setup.config).unlink()
    return ""


def start(setup: Setup, _: str) -> str:
    _write_config(setup.config)
    trials = Trials(Releases(INSTALL_ROOT))
    # An upgrade's guard would take this restart for a crash.
    trials.call_off()
    systemd.install(AGENT_UNIT, unit.text(setup.run))
    systemd.systemctl("restart", AGENT_UNIT)
    trials.remove_unused()
    return ""


def _write_config(config: AgentConfig) -> None:
    """A file that already says the same is kept, with its comments."""
    with suppress(FileNotFoundError, LlmgwError):
        if (
            yamlfile.parse(AGENT_CONFIG.read_bytes(), AgentConfig, name="", folder=AGENT_CONFIG.parent)
            == config
        ):
            return
    AGENT_CONFIG.parent.mkdir(mode=0o755, exist_ok=True)
    settings = {"node": config.node, "servers": config.servers} | config.model_dump(
        mode="json", exclude_defaults=True
    )
    write_atomic(AGENT_CONFIG, yamlfile.dump(settings), 0o644)


def set_up_exporter(setup: Setup, program: str) -> str:
    address = management_address(setup.config, setup.config.servers[0])
    return exporter.set_up(Path(program) if program else None, address)


def explain_block(setup: Setup, server: str) -> str:
    """`server` is the address that it dialled from, or empty if it has no route."""
    assert setup.listening is not None
    dial_back.stop_listening(setup.listening)
    if not server:
        return "It has no route there; give another address with --mgmt-addr."
    return dial_back.how_to_open(setup.config, server)


_VERBS: dict[str, Callable[[Setup, str], str]] = {
    "request": request,
    "accept": accept,
    "start": start,
    "exporter": set_up_exporter,
}
# These change no file, and so take no turn.
_QUESTIONS: dict[str, Callable[[Setup, str], str]] = {
    "listen": lambda setup, _: dial_back.listen(setup.config, setup.run).model_dump_json(),
    "blocked": explain_block,
    "peers": lambda setup, _: json.dumps(dial_back.how_to_open_for_peers(setup.config)),
}


def main() -> None:
    verb, argument = sys.argv[1:]
    given = sys.stdin.buffer.read()
    try:
        if verb == "doctor":
            print(examine(Expectations.model_validate_json(given)).model_dump_json())
        elif verb in _QUESTIONS:
            print(_QUESTIONS[verb](Setup.model_validate_json(given), argument))
        else:
            # A command whose server was killed may still be running when the next attempt's arrives.
            with Releases(INSTALL_ROOT).turn():
                print(_VERBS[verb](Setup.model_validate_json(given), argument))
    except (LlmgwError, OSError) as error:
        sys.exit(str(explain(error)))


if __name__ == "__main__":
    main()
