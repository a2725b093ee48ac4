"""The support matrix and the tunings, in each format and in the terminal."""

import json
import zipfile

import pytest

from sb.cli.options import Format
from sb.cli.output import print_run
from sb.results.folder import RunFolder
from sb.verdict.load.support import Cases, matrices
from tests.support.analysis import result
from tests.support.workloads import MODEL, Recorded, nodes

COLUMNS = [
    f"{dtype} {way}"
    for dtype in ("fp32", "tf32", "fp16", "bf16", "fp8", "int8")
    for way in ("forward", "backward")
]


def ending(node, row, column):
    if "8" in column and row != "op0":
        return "unsupported", f"\"{row}_cuda\" not implemented for '{column.split()[0]}'"
    if (node, row, column) == ("n1", "op7", "bf16 forward"):
        return "wrong", "off by 0.3 <b>"
    return "ran", ""


def write_run(folder, **changes):
    run = Recorded(folder)
    for node in nodes(2):
        job = run.job("operators", [node], **changes)
        for row in (f"op{number}" for number in range(55)):
            for column in COLUMNS:
                run.case(job, node, row, column, *ending(node, row, column))
        run.case(run.train(node, **changes), node, "bert-base", "pytorch bf16 train")
        job = run.job("pytorch-llama3-8b", [node], **changes)
        run.case(job, node, "llama3-8b", "pytorch bf16 train", "out of memory", "it needs 120 GiB")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("support") / "run", smoke=True)


def test_the_terminal_tells_hundreds_of_cases_in_a_few_lines(folder, capsys):
    run = RunFolder(folder)
    print_run(run, run.attempts(), None)
    text = capsys.readouterr().out
    assert "operators: 443 of 660 ran\n  1 wrong on n1: op7: bf16 forward\n    off by 0.3" in text
    assert "216 unsupported: op1, op2, op3, op4 and 50 more: fp8 forward, fp8 backward, int8" in text
    assert f"{MODEL}, pytorch-llama3-8b: 1 of 2 ran" in text
    assert len(text.splitlines()) < 25
    print_run(run, run.attempts(), Format.json)
    assert sum(len(reason["cells"]) for reason in json.loads(capsys.readouterr().out)["not_run"]) == 218


def test_every_format_has_the_matrix_its_reasons_and_the_tuning(folder, tmp_path):
    result(
        "report",
        "-d",
        folder,
        "--output-dir",
        tmp_path,
        *(f"--format={one}" for one in ("html", "md", "xlsx")),
    )
    html, markdown = ((tmp_path / f"report.{form}").read_text() for form in ("html", "md"))
    with zipfile.ZipFile(tmp_path / "report.xlsx") as book:
        sheets = "".join(book.read(name).decode() for name in book.namelist())
    for text in html, markdown, sheets:
        assert all(part in text for part in ("443 of 660 ran", "op54_cuda", "needs 120 GiB", "batch_size 32"))
        assert "0.3 &lt;b" in text
    assert "| op7 | ran | ran | ran | ran | ran | ran | partly wrong | ran | unsupported |" in markdown
    assert html.count("<sup>") == 218


def test_each_kind_of_hardware_has_its_own_matrix():
    cases = Cases()
    cases.add("operators", "mm_support", "old", "mm", "fp8", "unsupported", "no kernel")
    cases.add("operators", "mm_support", "new", "mm", "fp8", "ran", "")
    titles = [matrix.title for matrix in matrices(cases, {"A100": {"old"}, "H100": {"new"}, "CPU": {"idle"}})]
    assert titles == ["operators on A100: 0 of 1 ran", "operators on H100: 1 of 1 ran"]
