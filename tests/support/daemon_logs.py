"""Runs kvpool daemons whose output a test reads, without waiting for them to be ready."""

import os
import subprocess
import urllib.error

from support.direct_http import open_url
from support.pool import KVPOOL, wait_until


class LoggedDaemon:
    """One kvpool process, with its standard output and error in a file."""

    def __init__(self, log_path, command, env):
        self._log_path = log_path
        with log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | env)

    def log(self):
        return self._log_path.read_text()

    def wait_for(self, words):
        """Waits until the log has these words, and returns the log."""

        def has_them():
            has_ended = self.process.poll() is not None
            assert words in self.log() or not has_ended, self.log()
            return words in self.log()

        wait_until(has_them)
        return self.log()


class LoggedDaemons:
    """Starts LoggedDaemons, and kills them all at the end of a `with` statement."""

    def __init__(self, folder):
        self._folder, self._started = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for daemon in self._started:
            daemon.process.kill()
            daemon.process.wait()

    def start(self, *arguments, program=KVPOOL, inside=None, **env):
        """`inside` is the Sandbox to run it in, if any."""
        words = [*map(str, arguments)]
        command = inside.command(["kvpool", *words], env=env) if inside else [*program, *words]
        self._started.append(LoggedDaemon(self._folder / f"{len(self._started)}.log", command, env))
        return self._started[-1]


def http_get(address, path):
    """Returns the status and the text of a page, or None and "" if nothing listens there."""
    try:
        with open_url(f"http://{address}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except urllib.error.URLError:
        return None, ""
