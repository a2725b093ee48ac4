"""This is the first code to run on a node. It is sent as text, and unpacks and starts the worker.

Python 3.6 must be able to load it, so as to say that it is too old. It asks the runner for what
it needs with lines `sb-boot: WORD`, and reads nothing that it has not asked for.
"""

import gc
import hashlib
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # On the node, that file's text comes before this one's.
    from sb.node.trust import require_private, state_folders

MARK = "sb-boot: "
LOADER = "import sys;sys.path[:]=filter(None,sys.path);import json;exec(json.loads(sys.stdin.readline()))"
OLDEST = (3, 9)


def say(word: str) -> None:
    os.write(1, (f"\n{MARK}{word}\n").encode())  # A login banner may have left its last line open.


def become_root(password: "str | None") -> None:
    """Restart under sudo, or return if sudo refuses. Never wait at a prompt."""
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
    """Return a private folder. Another user who could write to it would choose the code that runs."""
    problems = []
    for folder in state_folders(os.getuid()):
        try:
            require_private(folder, os.getuid(), create=True)
            if os.access(folder, os.W_OK) and os.statvfs(folder).f_bavail >= 1024:
                return folder
            problems.append(f"{folder}: full or read-only")
        except OSError as error:
            problems.append(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror))
    fix = "fix that, or set SB_STATE_DIR on the node to a folder that only this user can write to"
    sys.exit("no folder to work in (" + "; ".join(problems) + "); " + fix)


def digest_of(files: "dict[str, bytes]") -> str:
    digest = hashlib.sha256()
    for name, content in files.items():
        digest.update(b"%s %d %s" % (name.encode(), len(content), content))
    return digest.hexdigest()[:16]


def is_intact(code: str, names: "list[str]", digest: str) -> bool:
    """A cleaner of old files removes some, and a crash soon after unpacking leaves some empty."""
    files = {}
    for name in names:
        try:
            with open(os.path.join(code, name), "rb", buffering=0) as file:
                files[name] = file.read()
        except OSError:
            return False
    return digest_of(files) == digest


def unpack(code: str) -> None:
    import io
    import zipfile
    from importlib.util import MAGIC_NUMBER

    say("archive " + MAGIC_NUMBER.hex())
    archive = zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))))
    for folder, _, names in os.walk(code):
        for name in names:
            if name.endswith(".pyc"):  # What damaged the source may have damaged these too.
                with suppress(OSError):
                    os.unlink(os.path.join(folder, name))
    # File by file, which suits workers that start together.
    for name in archive.namelist():
        path = os.path.join(code, name)
        draft = f"{path}.{os.urandom(4).hex()}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(draft, "wb") as file:
            file.write(archive.read(name))
        os.replace(draft, path)


def boot(settings: "dict[str, Any]") -> None:
    if sys.version_info[:2] < OLDEST:
        found = f"{sys.executable} is Python {sys.version.split()[0]}"
        sys.exit(f"{found} and sb needs 3.9 or later; choose one with ansible_python_interpreter")
    if settings["sudo"] and os.getuid() != 0:
        become_root(settings["sudo_password"])
    state = state_folder()
    code = os.path.join(state, "code-" + settings["digest"])
    if not is_intact(code, settings["names"], settings["digest"]):
        unpack(code)
    sys.path.insert(0, code)
    sys.dont_write_bytecode = False  # Otherwise every rank would compile the same files again.
    gc.disable()  # Importing makes many objects, and no garbage.
    try:
        from sb.worker.main import main
    except (EOFError, ValueError):  # Its bytecode is damaged.
        unpack(code)
        from sb.worker.main import main

    gc.freeze()
    gc.enable()
    say("ready")
    main(state, settings["worker"])
