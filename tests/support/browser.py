"""Opens a page in real headless Chromium, through the DevTools protocol on a pair of pipes."""

import itertools
import json
import os
import select
import signal
import subprocess
import tempfile
from contextlib import suppress

_RESPONSE_TIMEOUT_S = 120  # only ends a test that would hang
_FLAGS = [
    "--headless",
    "--no-sandbox",  # the sandbox refuses to run as root
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",  # offline
    "--remote-debugging-pipe",
]


class Browser:
    """One Chromium process with one tab.

    Attributes:
        requested_urls: The URLs that the current page has requested.
    """

    def __init__(self, program):
        self._profile = tempfile.TemporaryDirectory(prefix="edgereid-chromium-", ignore_cleanup_errors=True)
        command = [program, *_FLAGS, f"--user-data-dir={self._profile.name}", "about:blank"]
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command],  # it uses descriptors 3, 4
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._ids, self._buffer, self._session, self._events = itertools.count(1), b"", {}, []
        target = self.call_method("Target.createTarget", url="about:blank")
        self._session = self.call_method("Target.attachToTarget", flatten=True, **target)
        self.call_method("Page.enable")
        self.call_method("Network.enable")

    @property
    def requested_urls(self):
        return [e["params"]["request"]["url"] for e in self._events if e["method"] == "Network.requestWillBeSent"]

    def open_page(self, path, width):
        """Loads a file in a viewport of `width` CSS pixels."""
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
        self.call_method("Emulation.setDeviceMetricsOverride", **metrics)
        self._events.clear()
        self.call_method("Page.navigate", url=path.as_uri())
        self.evaluate_script("document.readyState == 'complete' || new Promise(done => addEventListener('load', done))")

    def evaluate_script(self, expression):
        """Returns the JSON value of a JavaScript expression."""
        response = self.call_method("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def get_texts(self, selector):
        """Returns the rendered text of each element that matches a CSS selector."""
        return self.evaluate_script(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.innerText)")

    def call_method(self, method, **parameters):
        """Returns the result of a DevTools method."""
        request = {"id": next(self._ids), "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._read_message()).get("id") != request["id"]:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._profile.cleanup()

    def _read_message(self):
        while b"\0" not in self._buffer:
            assert select.select([self._process.stdout], [], [], _RESPONSE_TIMEOUT_S)[0], "Chromium does not respond"
            chunk = self._process.stdout.read(2**20)
            assert chunk, "Chromium has exited"
            self._buffer += chunk
        message, _, self._buffer = self._buffer.partition(b"\0")
        return json.loads(message)
