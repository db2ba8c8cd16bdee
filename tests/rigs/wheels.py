"""A wheel that is named torch, and an index on loopback that wants a password for it."""

import base64
import contextlib
import functools
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

REQUIREMENT = "torch==2.5.1"
LOGIN = "ops:hunter2"
INFO = "torch-2.5.1.dist-info"
FILES = {
    "torch/__init__.py": "",
    "torch/version.py": "__version__ = '2.5.1'\ncuda = '12.4'\n",
    f"{INFO}/METADATA": "Metadata-Version: 2.1\nName: torch\nVersion: 2.5.1\n",
    f"{INFO}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    f"{INFO}/RECORD": "",
}


def wheel_folder(parent):
    folder = parent / "torch"
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "torch-2.5.1-py3-none-any.whl", "w") as wheel:
        for name, text in FILES.items():
            wheel.writestr(name, text)
    return folder


class Guarded(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(LOGIN.encode()).decode():
            super().do_GET()
        else:
            self.send_error(403)


@contextlib.contextmanager
def index(folder):
    """Yields its host and port."""
    wheel_folder(folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Guarded, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
