"""Debian's Chromium, driven by playwright, and the admin application served on loopback."""

import shutil
import threading
from contextlib import contextmanager

import uvicorn
from playwright.sync_api import sync_playwright

from tests.support import debian
from tests.support.cluster import free_port
from tests.support.waiting import until

_FLAGS = [
    # Nothing but loopback resolves, so neither a page nor Chromium itself can call out.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 127.0.0.2",
    "--no-proxy-server",
    "--disable-gpu",
]


@contextmanager
def chromium():
    debian.install("chromium", unless=lambda: shutil.which("chromium"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def served(app, **options):
    port = free_port()
    server = uvicorn.Server(
        uvicorn.Config(app, "127.0.0.1", port, lifespan="off", log_config=None, **options)
    )
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        until(lambda: server.started, "the application")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()
