"""Starts the servers that a benchmark compares, and prints its table."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

from rich.console import Console
from rich.table import Table

from stagemesh.local import broker as local_broker

STAGEMESH = [sys.executable, "-m", "stagemesh"]


@contextmanager
def running(command, port, env=None, path="/health"):
    """Yields the process and its base URL once `path` answers."""
    with tempfile.TemporaryFile("w+") as log:
        env = os.environ | (env or {})
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)
        try:
            while True:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=5):
                    break
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.02)
            yield process, f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
            process.wait()
            log.seek(0)
            sys.stderr.writelines(line for line in log if re.search(r"disagrees|^[\w.]*Error", line))


@contextmanager
def serve(*arguments):
    os.environ.setdefault("STAGEMESH_PACE_SPEECH", "0")  # all streams run at once, as they do at the peers
    with tempfile.TemporaryDirectory() as data:
        port = local_broker.free_port()
        with running([*STAGEMESH, "serve", *arguments, "--port", str(port), "--data-dir", data], port) as (_, url):
            yield url


@contextmanager
def broker():
    with tempfile.TemporaryDirectory() as data:
        command, url = local_broker.configure(local_broker.claim(Path(data)))
        with subprocess.Popen(command) as process:
            try:
                yield url
            finally:
                process.terminate()


def apart(function, *arguments, **keywords):
    """In a new process, so that neither side inherits the other's settings or keeps a device's memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def timed(function, *arguments, **keywords):
    start = time.monotonic()
    function(*arguments, **keywords)
    return time.monotonic() - start


def show(columns, rows):
    table = Table(*map(str, columns))
    for row in rows:
        table.add_row(*(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(width=140).print(table)
