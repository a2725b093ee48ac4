"""Opens a file in headless Chromium."""

import os
import subprocess
import tempfile

from tests.support.cli import need_program

_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --enable-logging=stderr"""


def chromium(path, *flags):
    """What it prints, and the messages of the page's console."""
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        words = [need_program("chromium"), *_FLAGS.split(), *as_root, f"--user-data-dir={profile}"]
        words += ["--host-resolver-rules=MAP * ~NOTFOUND", *flags, path.as_uri()]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
