"""Headless browsers that stay open and take real keys. Each speaks its own protocol, so no driver is needed.

A call waits for the browser's answer or for a condition, and never for a set time.
"""

import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

from render.browser import CHROMIUM

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
PATIENCE = 180  # seconds, after which a browser is taken to have hung
# The names of keys in the DOM, with their codes in Windows and in WebDriver.
KEYS = {
    "Tab": (9, "\ue004"),
    "Enter": (13, "\ue006"),
    "Escape": (27, "\ue00c"),
    "PageUp": (33, "\ue00e"),
    "PageDown": (34, "\ue00f"),
    "End": (35, "\ue010"),
    "Home": (36, "\ue011"),
    "ArrowLeft": (37, "\ue012"),
    "ArrowRight": (39, "\ue014"),
}
HEIGHT = 800


class Browser:
    def start(self, command, profile, **options):
        self.profile, self.pages = profile, 0
        with (profile / "log").open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"HOME": str(profile)},
                start_new_session=True,
                **options,
            )

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def open(self, source, *, width=1200, dark=False, scripts=True):
        self.pages += 1
        page = self.profile / f"page-{self.pages}.html"
        page.write_text(source, encoding="utf-8")
        self.load(page.as_uri(), width, dark, scripts)

    def each(self, selector, expression="it.textContent.trim()"):
        """The value of a JavaScript expression for each element, which it knows as `it`."""
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map((it) => ({expression}))"
        )

    def boxes(self, selector):
        return self.each(selector, "it.getBoundingClientRect().toJSON()")

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not self.evaluate(f"Boolean({condition})"):
            assert time.monotonic() < deadline, condition
            time.sleep(0.02)

    def read_until(self, end):
        data = bytearray()
        while (byte := self.stream.read(1)) != end:
            assert byte, f"The browser has ended:\n{(self.profile / 'log').read_text()}"
            data += byte
        return data


class Chromium(Browser):
    """Driven through the DevTools protocol."""

    def __init__(self, profile):
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(PATIENCE)
        self.stream, self.number, self.session, self.events = self.socket.makefile("rb"), 0, {}, []
        flags = [
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--hide-scrollbars",
            "--remote-debugging-pipe",
        ]
        flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # it refuses to start as root with one
        # It reads from descriptor 3 and writes to 4.
        moves = f"os.dup2({theirs.fileno()}, 3); os.dup2(3, 4)"
        launch = f"import os, sys; {moves}; os.execv(sys.argv[1], sys.argv[1:])"
        with theirs:
            command = [sys.executable, "-I", "-c", launch, CHROMIUM, *flags, "about:blank"]
            self.start(command, profile, pass_fds=[theirs.fileno()])

    def connect(self):
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Page.enable")
        self.call("Page.setLifecycleEventsEnabled", enabled=True)
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        super().close()
        self.stream.close()
        self.socket.close()

    def receive(self):
        message = json.loads(self.read_until(b"\0"))
        if message.get("method") == "Page.lifecycleEvent":
            self.events.append((message["params"]["loaderId"], message["params"]["name"]))
        return message

    def call(self, method, **params):
        self.number += 1
        message = {"id": self.number, "method": method, "params": params, **self.session}
        self.socket.sendall(json.dumps(message).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.number:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def load(self, address, width, dark, scripts):
        size = {"width": width, "height": HEIGHT, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.call("Emulation.setEmulatedMedia", features=[scheme])
        self.call("Emulation.setScriptExecutionDisabled", value=not scripts)
        loader = self.call("Page.navigate", url=address)["loaderId"]
        while (loader, "load") not in self.events:
            self.receive()

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def press(self, *keys):
        for key in keys:
            names = {"key": key, "code": key, "windowsVirtualKeyCode": KEYS[key][0]}
            self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" if key == "Enter" else "", **names)
            self.call("Input.dispatchKeyEvent", type="keyUp", **names)

    def shortcut(self, command):
        self.call("Input.dispatchKeyEvent", type="keyDown", commands=[command])
        self.call("Input.dispatchKeyEvent", type="keyUp")

    def screenshot(self):
        """The whole page as a PNG."""
        width, height = self.evaluate("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        return base64.b64decode(
            self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"]
        )


class Firefox(Browser):
    """Driven through Marionette."""

    def __init__(self, profile):
        self.socket, self.number = None, 0
        settings = {
            "marionette.port": 0,  # any that is free, which it then writes to a file
            "network.dns.disabled": True,
            "network.proxy.type": 0,
            "general.smoothScroll": False,
            "focusmanager.testmode": True,
            "ui.useOverlayScrollbars": 1,
        }
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in settings.items())
        (profile / "user.js").write_text("".join(lines))
        flags = ["--headless", "--marionette", "--remote-allow-system-access", "--no-remote"]
        self.start([FIREFOX, *flags, "--profile", str(profile)], profile)

    def connect(self):
        port, deadline = self.profile / "MarionetteActivePort", time.monotonic() + PATIENCE
        while not (port.exists() and port.read_text().strip()):
            assert self.process.poll() is None and time.monotonic() < deadline, (
                self.profile / "log"
            ).read_text()
            time.sleep(0.05)
        self.socket = socket.create_connection(("127.0.0.1", int(port.read_text())), PATIENCE)
        self.stream = self.socket.makefile("rb")
        self.receive()
        self.call("WebDriver:NewSession", timeouts={"script": 1000 * PATIENCE})

    def close(self):
        super().close()
        if self.socket:
            self.stream.close()
            self.socket.close()

    def receive(self):
        return json.loads(self.stream.read(int(self.read_until(b":"))))

    def call(self, method, **params):
        self.number += 1
        message = json.dumps([0, self.number, method, params]).encode()
        self.socket.sendall(b"%d:%s" % (len(message), message))
        _, _, error, result = self.receive()
        assert not error, error
        return result

    def load(self, address, width, dark, scripts):
        # A window cannot be as narrow as a phone, but the page's frame in it can.
        script = """const [width, height, dark, scripts] = arguments;
          gBrowser.selectedBrowser.style.cssText =
            `min-width: ${width}px; max-width: ${width}px; min-height: ${height}px; max-height: ${height}px`;
          gBrowser.selectedBrowser.getBoundingClientRect();
          Services.prefs.setIntPref("layout.css.prefers-color-scheme.content-override", dark ? 0 : 1);
          Services.prefs.setBoolPref("javascript.enabled", scripts);"""
        self.call("Marionette:SetContext", value="chrome")
        self.call("WebDriver:ExecuteScript", script=script, args=[width, HEIGHT, dark, scripts])
        self.call("Marionette:SetContext", value="content")
        self.call("WebDriver:Navigate", url=address)
        # The size and the theme reach the page's process on their own way.
        self.wait_for(
            f"innerWidth == {width} && matchMedia('(prefers-color-scheme: dark)').matches == {int(dark)}"
        )

    def evaluate(self, expression):
        return self.call("WebDriver:ExecuteScript", script=f"return ({expression})", args=[])["value"]

    def act(self, *actions):
        steps = [{"type": kind, "value": value} for kind, value in actions]
        self.call("WebDriver:PerformActions", actions=[{"type": "key", "id": "keys", "actions": steps}])

    def press(self, *keys):
        self.act(*((kind, KEYS[key][1]) for key in keys for kind in ("keyDown", "keyUp")))

    def shortcut(self, command):
        held = "\ue03d" if sys.platform == "darwin" else "\ue009"
        letter = {"copy": "c", "paste": "v"}[command]
        self.act(("keyDown", held), ("keyDown", letter), ("keyUp", letter), ("keyUp", held))

    def screenshot(self):
        """The whole page as a PNG."""
        return base64.b64decode(self.call("WebDriver:TakeScreenshot", full=True)["value"])
