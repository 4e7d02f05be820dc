"""The page in Chromium, on two workers behind nginx, on PostgreSQL through PgBouncer.

Each disturbance hits three conversations: two in mid-answer, one of which is then stopped, and one
at an approval.
"""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import free_port, shared_server
from tests.web.browser import expect, open_chat
from tests.web.support import Trips, chromium

# Requests take turns among the workers, so most do not reach the one that has their call.
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/log;
events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream workers {{ server 127.0.0.1:{one} max_fails=0; server 127.0.0.1:{other} max_fails=0; }}
  server {{
    listen 127.0.0.1:{port};
    location /agent/ {{
      proxy_pass http://workers/;
      proxy_set_header Host $http_host;
      proxy_http_version 1.1;
    }}
  }}
}}
"""


class Fleet(Trips):
    def __init__(self, folder, stack):
        super().__init__(folder)
        server = shared_server()
        pooler = stack.enter_context(pgbouncer(server.port))
        self._stack = stack
        self._database = server.new_database().replace(f":{server.port}/", f":{pooler}/")
        self._ports, port = [free_port(), free_port()], free_port()
        self.url, self.workers, self._proxy = f"http://127.0.0.1:{port}/agent/", {}, None
        one, other = self._ports
        (folder / "conf").write_text(NGINX.format(folder=folder, port=port, one=one, other=other))
        self.connect()
        stack.callback(self.disconnect)
        self.start()

    def connect(self):
        self._proxy = subprocess.Popen(
            ["nginx", "-e", self.folder / "log", "-c", self.folder / "conf"]
        )

    def disconnect(self):
        self._proxy.kill()
        self._proxy.wait()

    def start(self):
        def start_one(port):
            process, _ = self._stack.enter_context(self.serve(port, store=self._database))
            self.workers[process.pid] = process
            process.port = port

        self.workers = {pid: it for pid, it in self.workers.items() if it.poll() is None}
        with ThreadPoolExecutor() as threads:
            list(
                threads.map(start_one, set(self._ports) - {it.port for it in self.workers.values()})
            )

    def worker_at(self, gate):
        return self.workers[int((self.folder / f"{gate}.pid").read_text())]


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    if shutil.which("nginx") is None:
        pytest.skip("needs nginx")
    with ExitStack() as stack:
        yield Fleet(tmp_path_factory.mktemp("fleet"), stack)


@pytest.fixture(scope="module")
def chats(browser, fleet):
    with ExitStack() as stack:
        yield [
            stack.enter_context(open_chat(browser, fleet.url, reduced_motion="reduce"))
            for _ in range(3)
        ]


def reload(fleet, chats, item):
    for chat in chats:
        chat.page.reload()


def cut_the_network(fleet, chats, item):
    fleet.disconnect()
    for chat in chats:
        expect(chat.alerts).to_contain_text("connection to the server is lost")
    fleet.connect()


def kill_a_worker(fleet, chats, item):
    (worker := fleet.worker_at(item)).kill()
    worker.wait()


def restart_both(fleet, chats, item):
    for worker in fleet.workers.values():
        worker.terminate()
    assert [worker.wait(20) for worker in fleet.workers.values()] == [0, 0]
    expect(chats[0].alerts).to_contain_text("connection to the server is lost")
    fleet.start()


@pytest.mark.parametrize("disturb", [reload, cut_the_network, restart_both, kill_a_worker])
def test_the_page_the_history_and_the_ledger_agree(fleet, chats, disturb):
    kept, paid, stopped = (f"{disturb.__name__}-{it}" for it in ("kept", "paid", "stopped"))
    answering, approving, stopping = chats
    fleet.start()
    for chat, text in zip(chats, [f"hold {kept}", f"pay {paid}", f"hold {stopped}"], strict=True):
        chat.start_over(fleet.url)
        chat.say(text)
    for chat in (answering, stopping):
        chat.shows(["Done"], ["Waiting"])
    expect(approving.button("Allow")).to_be_visible()

    disturb(fleet, chats, kept)

    for chat in chats:
        expect(chat.alerts).to_be_empty()
        chat.shows(["Done"])
    fleet.open(kept)
    approving.button("Allow").click()
    stopping.button("Stop and undo").click()
    answering.shows(["Done"], ["Waiting is over."], [f"hold {kept}"])
    approving.shows(["Done", "Done"], ["Settled."])
    stopping.shows(["Undone"])
    for chat in chats:
        chat.is_idle()
    assert answering.history() == [["book: ok", "Waiting is over."]]
    assert approving.history() == [["book: ok", "pay: ok", "Settled."]]
    assert stopping.history()[0][0] == "book: undone"
    ledgers = [fleet.ledger(it) for it in (kept, paid, stopped)]
    assert ledgers == [["book"], ["book", "pay"], ["book", "unbook"]]
