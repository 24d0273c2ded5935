"""Pictures of every page, empty and at 200 nodes, light and dark, and what each page costs the server.

python -m tests.dashboard.screenshots FOLDER [WORD...]     only the pictures whose names hold a WORD

Its readme.png, made smaller with pngquant, is docs/images/dashboard.png.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

from llmgw.config.server import ServerConfig
from llmgw.control.access import sign_in
from llmgw.server.state import open_state
from llmgw.store import demand
from tests.dashboard import seed
from tests.dashboard.browser import chromium, served
from tests.support.admin import ROOT, Listener

RACKS = 25
ALWAYS = {
    "cluster": "",
    **{
        name: f"/{name}"
        for name in [
            "models",
            "slurm",
            "operations",
            "events",
            "usage",
            "requests",
            "keys",
            "accounts",
            "account",
            "sign-in",
        ]
    },
}
FULL = {
    "node": "/nodes/gpu014",
    "node-installing": "/nodes/gpu002",
    "model": "/model?name=qwen3-235b&period=6h",
    "model-unplaced": "/model?name=deepseek-v3",
    "model-failed": "/model?name=finetune",
    "placement": "/placement?name=qwen3-235b",
    "logs": "/logs?target=finetune",
    "operation": "/operation?id=drain/gpu007",
    "not-found": "/nodes/gpu1000",
}
DIALOGS = {
    "dialog-hold": ("", "Hold rack:r1", "Also move"),
    "dialog-deploy": ("/models", "Deploy", None),
    "dialog-schedule": ("/slurm", "Edit nights", None),
    "dialog-key": ("/keys", "Create a key", None),
}


def _cost(listener, address):
    with httpx.Client(
        headers={"Authorization": f"Bearer {listener.tokens['admin']}"}, trust_env=False, timeout=120
    ) as http:
        times = []
        for _ in range(5):
            began, page = time.process_time(), http.get(address)
            times.append(time.process_time() - began)
    return f"{statistics.median(times) * 1000:.0f} ms of CPU, {len(page.content) // 1000} kB"


def shoot(browser, folder, room, words):
    with tempfile.TemporaryDirectory() as home:
        os.environ["LLMGW_CACHE"] = f"{home}/cache"
        cluster = open_state(ServerConfig(state_dir=home, **seed.settings(RACKS) if room == "full" else {}))
        listener, pages = Listener(cluster), dict(ALWAYS)
        if room == "full":
            # The gateway reports once, and a slow machine must not make it silent.
            demand.SILENT_AFTER = 86400.0
            seed.fill(listener.with_accounts().cluster, RACKS, minutes=1440)
            pages |= FULL | {name: path for name, (path, _, _) in DIALOGS.items()}
        with cluster.store.writing() as db:
            link = sign_in.new_link(db, ROOT, "ada" if room == "full" else None)
        with served(listener.app) as url:
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.on("console", lambda message: print("   ", message.text))
            page.on("pageerror", lambda error: print("   ", error))
            page.goto(url + link.path)
            for name, path in pages.items():
                if words and not any(word in f"{room}-{name}" for word in words):
                    continue
                if room == "full" and name not in DIALOGS:
                    # An open page refreshes itself, and that would be counted too.
                    page.goto("about:blank")
                    print(f"{name}: {_cost(listener, f'{url}/admin{path}')}", flush=True)
                page.goto(f"{url}/admin{path}")
                if name in DIALOGS:
                    _, button, tick = DIALOGS[name]
                    page.get_by_role("link", name=button, exact=True).first.click()
                    page.wait_for_selector("dialog form:not([aria-busy])")
                    if tick:
                        page.get_by_label(tick).check()
                        page.wait_for_selector("dialog #confirm:enabled")
                height = page.evaluate("document.documentElement.scrollHeight")
                clip = {
                    "x": 0,
                    "y": 0,
                    "width": 1440,
                    "height": 900 if name in DIALOGS else min(height, 1700),
                }
                for theme in ("light", "dark"):
                    page.emulate_media(color_scheme=theme)
                    page.screenshot(path=folder / f"{room}-{name}-{theme}.png", full_page=True, clip=clip)
                if (room, name) == ("full", "cluster"):
                    page.emulate_media(color_scheme="light")
                    page.screenshot(path=folder / "readme.png", full_page=True, clip=clip | {"height": 1014})
            page.close()
        cluster.store.close()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with chromium() as opened:
        for kind in ("empty", "full"):
            shoot(opened, Path(sys.argv[1]), kind, sys.argv[2:])
