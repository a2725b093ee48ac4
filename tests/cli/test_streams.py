"""What becomes of the exit code when nobody reads the output."""

import os
import pty
import subprocess
import sys

import pytest

from tests.support.cli import Done, command, entry


def sb_into(sb, *arguments, stdout, stderr=subprocess.PIPE, launcher=()):
    env = {name: value for name, value in sb.env.items() if name != "PYTHONUNBUFFERED"}
    program = [*launcher, sys.executable, "-m", "sb", *arguments]
    done = subprocess.run(
        program, cwd=sb.folder, env=env, stdout=stdout, stderr=stderr, text=True, timeout=sb.patience
    )
    return Done(done.returncode, "", done.stderr or "", sb.folder / "out")


@pytest.fixture
def unread():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize(("run", "form", "code"), [("echo value=1", "json", 0), ("false", "table", 1)])
def test_a_run_outlives_its_reader(sb, unread, run, form, code):
    flags = ["-c", sb.config({"command": command(run)}), "--output-dir", "out", "-o", form]
    done = sb_into(sb, "run", *flags, stdout=unread, stderr=unread).expect(code)
    assert done.job["status"] == ["ok", "failed"][code]


@pytest.mark.parametrize(("words", "code"), [("--help", 0), ("benchmark list", 0), ("run -c absent.yaml", 2)])
def test_other_commands_keep_their_exit_codes_too(sb, unread, words, code):
    sb_into(sb, *words.split(), stdout=unread, stderr=unread).expect(code)


def test_a_dry_run_of_millions_of_jobs_ends_with_its_reader(sb, unread):
    config = sb.config({"tcp-bw": entry(name="mpi", proc_num=1, pattern={"type": "pair-wise"})})
    sb_into(sb, "run", "-c", config, "-l", "n[1-4096]", "--dry-run", stdout=unread).expect(0)


def test_a_run_in_the_background_outlives_its_terminal(sb):
    ours, theirs = pty.openpty()
    config = sb.config(
        {"command": command(f"until [ -e {sb.folder}/gate ]; do sleep 0.1; done; echo value=1")}
    )
    arguments = [sys.executable, "-m", "sb", "run", "-c", config]
    process = subprocess.Popen(arguments, cwd=sb.folder, env=sb.env, stdout=theirs, stderr=theirs)
    sb.started.append(process)
    os.close(theirs)
    os.read(ours, 1)
    os.close(ours)
    (sb.folder / "gate").touch()
    assert process.wait(sb.patience) == 0


def test_output_that_was_closed(sb):
    closing = ["sh", "-c", 'exec "$@" >&-', "sh"]
    assert sb_into(sb, "version", stdout=None, launcher=closing).expect(0).err == ""


def test_a_full_disk_is_an_error_for_the_output_but_not_for_messages(sb):
    config = sb.config({"command": command("echo value=1")})
    with open("/dev/full", "w") as full:
        done = sb_into(sb, "version", stdout=full).expect(3)
        assert done.err == "error: standard output: No space left on device\n"
        sb_into(sb, "run", "-c", config, stdout=subprocess.DEVNULL, stderr=full).expect(0)
