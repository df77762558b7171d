"""otel-tui, a viewer of traces that is built on the OpenTelemetry Collector, in a terminal that a test reads."""

import os
import pty
import select
import termios

import pyte

from tests.compose.engines import tool
from tests.support.processes import free_port, wait_for

_ROWS, _COLUMNS = 60, 200


class TraceViewer:
    def __init__(self, launch):
        self._terminal, theirs = pty.openpty()
        launch.callback(os.close, self._terminal)
        launch.callback(os.close, theirs)
        termios.tcsetwinsize(theirs, (_ROWS, _COLUMNS))
        self._screen = pyte.Screen(_COLUMNS, _ROWS)
        self._stream = pyte.ByteStream(self._screen)
        http, grpc = free_port(), free_port()
        self.url, self.grpc_url = f"http://127.0.0.1:{http}", f"http://127.0.0.1:{grpc}"
        options = ["--host", "127.0.0.1", "--http", http, "--grpc", grpc, "--disable-internal-metrics"]
        # The leader of a session takes the first terminal that it opens for its own.
        on_terminal = ["sh", "-c", 'exec "$@" <>"$0"', os.ttyname(theirs)]
        launch.run([*on_terminal, tool("otel-tui"), *options], {"TERM": "xterm"}, "otel-tui")
        self.wait_for("Traces (t)")

    def text(self):
        while select.select([self._terminal], [], [], 0)[0]:
            self._stream.feed(os.read(self._terminal, 2**16))
        return "\n".join(self._screen.display)

    def wait_for(self, *words):
        try:
            wait_for(lambda: all(word in self.text() for word in words), f"{words} on the screen", 60)
        except AssertionError as error:
            error.add_note(self.text())
            raise
        return self.text()

    def press(self, keys):
        os.write(self._terminal, keys.encode())
