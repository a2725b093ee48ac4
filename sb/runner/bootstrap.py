"""The first code to run on a node. It is sent as text, and unpacks and starts the worker.

Python 3.6 must be able to load it, so as to say that it is too old. It asks the runner for what
it needs with lines `sb-boot: WORD`, and reads nothing that it has not asked for.
"""

import os
import stat
import sys
from typing import Any

MARK = "sb-boot: "
LOADER = "import sys;sys.path[:]=filter(None,sys.path);import json;exec(json.loads(sys.stdin.readline()))"
OLDEST = (3, 9)


def say(word: str) -> None:
    os.write(1, (f"\n{MARK}{word}\n").encode())  # A login banner may have left its last line open.


def become_root(password: "str | None") -> None:
    """Starts again under sudo, or returns. It never waits at a prompt."""
    import shutil
    import subprocess

    def works(options: "list[str]", answer: str) -> bool:
        probe = subprocess.Popen(["sudo", *options, "true"], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
        probe.communicate(answer.encode())
        return probe.returncode == 0

    if shutil.which("sudo"):
        names = ("PATH", "SSH_CONNECTION", "SB_STATE_DIR")
        kept = [f"{name}={os.environ[name]}" for name in names if name in os.environ]
        program = ["env", *kept, sys.executable, "-c", LOADER, "sb-worker"]
        quietly, with_password = ["-n", "-k"], ["-S", "-k", "-p", ""]
        if works(quietly, ""):
            say("again")
            os.execvp("sudo", ["sudo", *quietly, *program])
        if password and works(with_password, password + "\n"):
            say("password-then-again")
            os.execvp("sudo", ["sudo", *with_password, *program])
    say("no-root")


def state_folder() -> str:
    """A private folder on the node's own disk: homes are often shared, and sometimes read-only."""
    chosen = os.environ.get("SB_STATE_DIR")
    problems = []
    for base in [chosen] if chosen else ["/var/tmp", "/tmp", "/dev/shm"]:
        folder = os.path.join(base, f"sb-{os.getuid()}")
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            found = os.lstat(folder)
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
                raise OSError(0, "others could write to it")  # and so choose the code that we run
            if not os.access(folder, os.W_OK) or os.statvfs(folder).f_bavail < 1024:
                raise OSError(0, "full or read-only")
            return folder
        except OSError as error:
            problems.append(f"{folder}: {error.strerror}")
    sys.exit("no folder to work in (" + "; ".join(problems) + "); make room, or set SB_STATE_DIR on the node")


def unpack(code: str, names: "list[str]", size: int) -> None:
    def complete() -> bool:
        return all(os.path.exists(os.path.join(code, name)) for name in names)

    if complete():
        return
    import io
    import shutil
    import tempfile
    import zipfile

    say("archive")
    draft = tempfile.mkdtemp(dir=os.path.dirname(code))
    try:
        zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(size))).extractall(draft)
        for name in names:
            # File by file, which also mends a copy that a cleaner of old files has thinned out.
            os.makedirs(os.path.dirname(os.path.join(code, name)), exist_ok=True)
            os.replace(os.path.join(draft, name), os.path.join(code, name))
    finally:
        shutil.rmtree(draft)


def boot(settings: "dict[str, Any]") -> None:
    if sys.version_info[:2] < OLDEST:
        found = f"{sys.executable} is Python {sys.version.split()[0]}"
        sys.exit(f"{found} and sb needs 3.9 or later; choose one with ansible_python_interpreter")
    if settings["sudo"] and os.getuid() != 0:
        become_root(settings["sudo_password"])
    state = state_folder()
    code = os.path.join(state, "code-" + settings["digest"])
    unpack(code, settings["names"], settings["size"])
    sys.path.insert(0, code)
    sys.dont_write_bytecode = False  # or every rank would compile the same files again
    from sb.worker.main import main

    say("ready")
    main(state, settings["worker"])
