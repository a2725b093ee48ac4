"""An acceptance's folder holds all that it was judged by. All goes through the command line."""

import json
import shutil

import pytest

from tests.accept.test_proof import accept, by_node, limits, states, verdict
from tests.support.in_process import AllInProcessSb


@pytest.fixture
def sb(sb):
    return AllInProcessSb(**vars(sb))


def judged(sb, *flags, code):
    return json.loads(sb("result", "verdict", *flags, "--output", "json").expect(code).out)


def test_a_folder_gives_the_same_verdict_once_its_criteria_files_are_gone(sb):
    waivers = sb.write("w.yaml", "waivers: [{node: b, reason: as agreed, until: 2999-01-01}]")
    thresholds = sb.write("t.yaml", "kinds: {other: {loss: 0.5}}")
    flags = *limits(sb, "command/value", 90), "--waivers", waivers, "--thresholds", thresholds
    accept(sb, {"command": by_node(100, 80, 85, 100, 100)}, *flags, nodes="abcde").expect(1)
    first = verdict(sb)
    assert states(sb) == "awraa"
    for name in ("w.yaml", "t.yaml", "limits.yaml"):
        (sb.folder / name).unlink()
    shutil.copytree(sb.folder / "out", sb.folder / "elsewhere")
    (sb.folder / "elsewhere/verdict.json").unlink()
    assert judged(sb, "-d", "elsewhere", code=1) == first
    sb("accept", "--resume", "out").expect(1)
    assert states(sb) == "awraa"


def test_other_criteria_write_only_to_another_folder(sb):
    done = accept(sb, {"command": by_node(100, 104, 104)}, nodes="abc").expect(0)
    before, flags = (
        (done.folder / "verdict.json").read_bytes(),
        ("-d", "out", *limits(sb, "command/value", 102)),
    )
    assert "Nothing was written" in sb("result", "verdict", *flags).expect(1).out
    assert "choose another --output-dir" in sb("result", "report", *flags).expect(2).err
    assert (
        "choose another --output-dir" in sb("result", "verdict", *flags, "--output-dir", "out").expect(2).err
    )
    sb("result", "verdict", *flags, "--output-dir", "other").expect(1)
    assert json.loads((sb.folder / "other/verdict.json").read_text())["state"] == "reject"
    assert (done.folder / "verdict.json").read_bytes() == before


def test_history_shows_a_loss_that_all_share_and_is_kept_in_the_folder(sb):
    speed = sb.write("speed", "100")
    checks = {"command": by_node(*[f"$(cat {speed})"] * 3)}
    accept(sb, checks, nodes="abc").expect(0)
    (sb.folder / "out").rename(sb.folder / "earlier")
    speed.write_text("80")
    assert (
        "20% below its earlier runs" in accept(sb, checks, "--history", "earlier", nodes="abc").expect(3).out
    )
    shutil.rmtree(sb.folder / "earlier")
    assert judged(sb, "-d", "out", code=3) == verdict(sb)
    sb("accept", "--resume", "out").expect(3)
    assert (states(sb), len(verdict(sb)["fabric"])) == ("iii", 1)


def test_damaged_criteria_are_named(sb):
    accept(sb, {"command": by_node(100, 100)}, nodes="ab").expect(0)
    sb.write("out/criteria.json", '{"thresholds": 3}')
    assert "criteria.json: damaged" in sb("result", "verdict", "-d", "out").expect(2).err
    (sb.folder / "out/criteria.json").unlink()
    sb("accept", "--resume", "out").expect(0)
