"""npm's oidc-provider on loopback. provider.js says what a test can change about it."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support import node_js
from tests.support.cluster import PLAIN_HTTP, free_port

HERE = Path(__file__).parent
SECRET = "a secret: with + and % in it, of 32 bytes or more"
PEOPLE = {
    "sub-ana": {
        "preferred_username": "ana",
        "name": "Ana N",
        "email": "ana@example.org",
        "groups": ["physics"],
    },
    "sub-hal": {"preferred_username": "hal", "email": "hal@example.org", "groups": ["hpc-admins", "physics"]},
    "sub-zoe": {"preferred_username": "zoe"},
}


class Provider:
    def __init__(self, scheme="http"):
        # Another site than llmgw's 127.0.0.1, so that SameSite has its say.
        self.url = f"{scheme}://127.0.0.2:{free_port()}"
        self.settings = {
            "issuer": self.url,
            "client_id": "llmgw",
            "client_secret": SECRET,
            "groups_claim": "groups",
            "roles": {"hpc-admins": "admin"},
        }

    @contextmanager
    def running(self, *dashboards, tls=None):
        callbacks = [f"{url}/admin/sign-in/callback" for url in dashboards]
        client = {"client_id": "llmgw", "client_secret": SECRET, "redirect_uris": callbacks}
        options = json.dumps({"issuer": self.url, "client": client, "tls": tls and str(tls)})
        with (
            (HERE / "provider.js").open() as program,
            subprocess.Popen(
                ["node", "--input-type=module", "-", options],
                cwd=node_js.packages(HERE),
                env=node_js.environment(),
                stdin=program,
                stdout=subprocess.PIPE,
                text=True,
            ) as process,
        ):
            try:
                assert "listening\n" in process.stdout, "the provider did not start"
                yield self
            finally:
                process.kill()

    def change(self, **changes):
        """Gives the numbers of refreshes and of hanging calls so far, and the refresh tokens."""
        return httpx.post(f"{self.url}/control", json=changes, **PLAIN_HTTP).json()

    def reset(self):
        self.change(reset=True, people=PEOPLE)

    def change_person(self, subject, **claims):
        self.change(people=PEOPLE | {subject: PEOPLE.get(subject, {}) | claims})

    def disable(self, subject):
        self.change(people={each: claims for each, claims in PEOPLE.items() if each != subject})
