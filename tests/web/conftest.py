"""The jobs, the server, the browser and Prometheus all run on one host that has nothing but loopback."""

import contextlib
import http.client
import os
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.hosts import inside, loopback_only
from tests.support.programs import SHOAL, program
from tests.support.ranks import Job


class Host:
    def __init__(self, network, folder, stack):
        self.network = network
        self.folder = folder
        self._stack = stack

    def job(self, size, function, backend="shoal", **env):
        hosts = self.network.names * size
        return self._stack.enter_context(
            Job(size, function, backend=backend, env={"TMPDIR": str(self.folder), **env}, hosts=hosts)
        )

    def start(self, *words, **options):
        command, env = self.network.command(0, *words), os.environ | {"TMPDIR": str(self.folder)}
        process = self._stack.enter_context(subprocess.Popen(command, text=True, env=env, **options))
        self._stack.callback(process.kill)
        return process

    def serve(self, *words):
        """Starts `shoal status --web`, and returns the address that it prints first."""
        self.server = self.start(*SHOAL, "status", "--web", 0, *words, stdout=subprocess.PIPE)
        return self.server.stdout.readline().strip()

    def request(self, url, method="GET", **headers):
        parts = urlsplit(url)
        with inside(self.network), contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as client:
            client.request(method, f"{parts.path}?{parts.query}", headers=headers)
            reply = client.getresponse()
            return reply.status, reply.read().decode()


@pytest.fixture(scope="package")
def network():
    with loopback_only() as made:
        yield made


@pytest.fixture
def host(network, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Host(network, tmp_path, stack)


@pytest.fixture(scope="module")
def browser(network):
    path = program("chromium-headless-shell")
    expect.set_options(timeout=60_000)
    with contextlib.ExitStack() as stack:
        with inside(network):
            driver = stack.enter_context(sync_playwright())  # which starts the browser
        yield stack.enter_context(contextlib.closing(driver.chromium.launch(executable_path=path)))


@pytest.fixture
def page(browser):
    """It must log no error, and ask for nothing from elsewhere."""
    with contextlib.closing(browser.new_context(viewport={"width": 1280, "height": 720})) as context:
        page, problems, servers = context.new_page(), [], set()

        def note(message):
            if message.type == "error" and "net::ERR_" not in message.text:  # a test may stop the server
                problems.append(message.text)

        page.on("pageerror", problems.append)
        page.on("console", note)
        page.on("request", lambda asked: servers.add(urlsplit(asked.url).netloc))
        yield page
        assert (problems, len(servers)) == ([], 1)


@pytest.fixture
def photograph(page):
    """Keeps a picture of the page in the folder that SCREENSHOTS names, if it is set."""

    def take(name):
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)

    return take
