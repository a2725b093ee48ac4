"""Read a table of measurements from another tool or a person, with a row for each value."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sb.errors import UsageError
from sb.plan.hosts import is_host_name
from sb.results.folder import RunFolder
from sb.results.records import Attempt, Better, Cause, Gpus, Result, ReturnCode, group_name, now
from sb.tables.delimited import rows_of
from sb.text import did_you_mean, natural_key, some
from sb.user_files import read_text
from sb.verdict.settings.thresholds import Thresholds, without_tag

REQUIRED = ("node", "metric", "value")
OPTIONAL = ("gpu", "adapter", "peer", "repeat", "unit", "better", "model")

_MOST_BYTES = 64 << 20
_MOST_GPUS = 1024
_NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
# Ignoring such a column would turn different parts into repeats of one.
_OTHER_TITLES = {
    **dict.fromkeys(("device", "device_id", "card", "rank", "local_rank"), "gpu"),
    **dict.fromkeys(("nic", "hca", "rail"), "adapter"),
    **dict.fromkeys(("partner", "target", "dst", "dest"), "peer"),
}
_PLACE = ("node", "metric", "gpu", "adapter", "peer", "repeat")
_BETTER: dict[str, Better] = {"higher": "higher", "lower": "lower"}


@dataclass(frozen=True)
class Row:
    where: str  # file and line
    node: str
    name: str  # BENCHMARK/METRIC
    value: float | None
    unit: str
    better: Better
    gpu: int | None
    adapter: str
    peer: str
    repeat: int | None
    model: str


def read_rows(path: Path, thresholds: Thresholds) -> list[Row]:
    lines = rows_of(read_text(path, "table", most_bytes=_MOST_BYTES), path)
    for number, cells in lines:  # A spreadsheet may have a caption above its header.
        titles = [cell.lower() for cell in cells]
        if len({*titles} & {*REQUIRED, *OPTIONAL}) > 1 or number > 20:
            _check_titles(titles, f"{path}:{number}")
            break
    else:
        raise UsageError(f"{path}: has no header; its first line must name the columns {', '.join(REQUIRED)}")
    rows, others = [], {title: dict[tuple[str, ...], str]() for title in titles if title in _OTHER_TITLES}
    for number, cells in lines:
        if any(cells[len(titles) :]):
            fix = "quote a cell that holds a comma, and write numbers as 1234.5"
            raise UsageError(f"{path}:{number}: has more cells than the header; {fix}")
        if [cell.lower() for cell in cells] != titles:  # Files that were joined have them again.
            named = defaultdict(str, zip(titles, cells, strict=False))
            row = _row(named, f"{path}:{number}", thresholds)
            for title, seen in others.items():
                if seen.setdefault(tuple(named[one] for one in _PLACE), named[title]) != named[title]:
                    hint = f"did you mean '{_OTHER_TITLES[title]}'? If not, put it into the metric's name"
                    raise UsageError(
                        f"{row.where}: only the unknown column '{title}' tells this row from another; {hint}"
                    )
            rows.append(row)
    if not rows:
        raise UsageError(f"{path}: has a header, but no measurement")
    return _without_unused_cells(rows)


def _without_unused_cells(rows: Sequence[Row]) -> list[Row]:
    """Leave out the empty diagonal of a matrix, and the empty half of a triangular one."""
    filled = defaultdict[str, set[tuple[str, str]]](set)
    for row in (row for row in rows if row.peer and row.value is not None):
        filled[row.name].add((row.node, row.peer))
    triangles = {name: pairs for name, pairs in filled.items() if _is_a_triangle(pairs)}
    return [
        row
        for row in rows
        if (row.peer or row.value or row.name not in filled)
        and (row.peer, row.node) not in triangles.get(row.name, ())
    ]


def _is_a_triangle(pairs: set[tuple[str, str]]) -> bool:
    """Tell whether most pairs of several nodes have a value, and each in one direction only."""
    possible = math.comb(len({node for pair in pairs for node in pair}), 2)
    return 3 * len(pairs) > 2 * possible > 2 and not any(pair[::-1] in pairs for pair in pairs)


def _check_titles(titles: Sequence[str], where: str) -> None:
    """Check the header. Unknown columns are ignored, unless one looks like a misspelled known one."""
    missing = [name for name in (*REQUIRED, *OPTIONAL) if name not in titles]
    for title in titles:
        if title in (*REQUIRED, *OPTIONAL) and titles.count(title) > 1:
            raise UsageError(f"{where}: has two columns '{title}'; keep one")
        if title not in (*REQUIRED, *OPTIONAL) and len(title) < 12 and (hint := _misspelt(title, missing)):
            raise UsageError(f"{where}: sb does not know the column '{title}'{hint}")
    if lacking := [name for name in REQUIRED if name in missing]:
        raise UsageError(f"{where}: lacks the column {some(lacking)}; it needs {', '.join(REQUIRED)}")


def _misspelt(title: str, missing: Sequence[str]) -> str:
    stem = re.sub(r"[ _-]?(id|index|name)$", "", title)
    return f"; did you mean '{stem}'?" if stem in missing else did_you_mean(title, missing)


def _row(cells: Mapping[str, str], where: str, thresholds: Thresholds) -> Row:
    node, peer, name = cells["node"], cells["peer"], cells["metric"]
    for column, host in (("node", node), ("peer", peer or node)):
        if not is_host_name(host):
            raise UsageError(f"{where}: {column}: '{host:.80}' is not a host name")
    if not re.fullmatch(r"[^/@#\s][^/@#]{0,99}/\S.{0,199}", name):
        raise UsageError(
            f"{where}: metric: write '{name:.80}' as BENCHMARK/METRIC, such as gemm-flops/fp32_flops"
        )
    value = _value(cells["value"], where)
    better = _better(cells["better"], name, where, thresholds)
    return Row(
        where,
        node,
        name,
        # A pair that carried nothing has failed, and failures tell which end is at fault.
        None if peer and better == "higher" and (value or 0) <= 0 else value,
        cells["unit"],
        better,
        _whole(cells["gpu"], f"{where}: gpu", _MOST_GPUS),
        cells["adapter"],
        "" if peer == node else peer,
        _whole(cells["repeat"], f"{where}: repeat", math.inf),
        cells["model"],
    )


def _value(text: str, where: str) -> float | None:
    if text.lower() in _NO_VALUE:
        return None
    # In 1,234 the comma may be either mark, and a wrong guess is a factor of a thousand.
    is_decimal_comma = re.fullmatch(r"\d+,\d+", text) and not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text)
    try:
        value = float(text.replace(",", ".") if is_decimal_comma else text)
    except ValueError:
        raise UsageError(f"{where}: value: '{text:.40}' is not a number; write it as 1234.5") from None
    return value if math.isfinite(value) else None


def _whole(text: str, where: str, limit: float) -> int | None:
    if not text:
        return None
    found = re.fullmatch(r"(?:gpu ?)?([0-9]{1,18})(?:\.0*)?", text, re.IGNORECASE)  # pandas writes 3.0
    if not found or int(found[1]) >= limit:
        raise UsageError(f"{where}: '{text:.40}' is not an index; count them from 0")
    return int(found[1])


def _better(text: str, name: str, where: str, thresholds: Thresholds) -> Better:
    found = None if text else thresholds.kind_of(without_tag(name))
    if better := _BETTER.get(text.lower()) or (found and found[0].better):
        return better
    raise UsageError(
        f"{where}: better: say whether a higher or a lower {name} is better, as 'higher' or 'lower'"
    )


def check_alike(rows: Iterable[Row]) -> None:
    first: dict[str, Row] = {}
    for row in (row for row in rows if row.value is not None):
        known = first.setdefault(row.name, row)
        if (row.unit, row.better) != (known.unit, known.better):
            theirs = f"{known.where} has '{known.unit}' and '{known.better}'"
            raise UsageError(
                f"{row.where}: {row.name} has another unit or direction, where {theirs}; use one"
            )


def record(folder: RunFolder, rows: Sequence[Row]) -> None:
    """Record a job for each benchmark on each node, or from each node to each of its peers."""
    adapters = {
        name: slot for slot, name in enumerate(sorted({row.adapter for row in rows} - {""}, key=natural_key))
    }
    jobs: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in rows:
        jobs[row.name.partition("/")[0], row.node, row.peer].append(row)
    gpus, started = _gpus(rows), now()
    working = {end for row in rows if row.value is not None for end in _ends(row)}
    for (benchmark, node, peer), own in jobs.items():
        nodes = [node, peer] if peer else [node]
        job = f"{benchmark}@{group_name(nodes)}"
        results = list(_results(job, nodes, own, adapters))
        folder.add_results(results)
        empty, cause = _first_empty(own, working)
        ranks = [result.rank for result in results if result.rank is not None]
        code = ReturnCode.INVALID_RESULT if empty else ReturnCode.OK
        attempt = Attempt(
            job,
            1,
            benchmark,
            nodes,
            started,
            smoke=False,
            status="failed" if empty else "ok",
            cause=cause,
            reason=f"{empty.where} has no valid value for {empty.name}" if empty else None,
            seconds=0.0,
            log=None,
            return_codes={name: [code] for name in nodes},
            suffixes=list(range(max(ranks) + 1)) if ranks else None,
            from_table=True,
            gpus={name: gpus[name] for name in nodes if name in gpus} or None,
        )
        folder.add_attempt(attempt)


def _ends(row: Row) -> set[tuple[object, ...]]:
    """Return the part that the row measures. A pair has one at each end."""
    nodes = enumerate(filter(None, (row.node, row.peer)))
    return {(node, end, bool(row.peer), row.name, row.gpu, row.adapter) for end, node in nodes}


def _first_empty(rows: Sequence[Row], working: set[tuple[object, ...]]) -> tuple[Row | None, Cause | None]:
    """Return a row without a value, and the cause. A part that has other values is not dead."""
    empty = [row for row in rows if row.value is None]
    if never := next((row for row in empty if not _ends(row) <= working), None):
        return never, "unknown"
    return (empty[0], "setup") if empty else (None, None)


def _gpus(rows: Sequence[Row]) -> dict[str, Gpus]:
    """Return each node's GPUs. A node that is only named as a peer gets its partner's model."""
    indices, spellings = defaultdict(set), {row.model.casefold(): row.model for row in rows}
    for row in rows:
        indices[row.node].add(row.gpu)
    models = {row.peer: row.model for row in rows if row.peer and row.model}
    models |= {row.node: row.model for row in rows if row.model}
    return {
        node: Gpus(model=spellings[model.casefold()], count=len(indices[node] - {None}) or None)
        for node, model in models.items()
    }


def _results(
    job: str, nodes: Sequence[str], rows: Iterable[Row], adapters: Mapping[str, int]
) -> Iterator[Result]:
    for row in rows:
        benchmark, _, metric = row.name.partition("/")
        for node in nodes if row.value is not None else ():
            yield Result(
                job,
                1,
                node,
                benchmark,
                metric,
                adapters.get(row.adapter) if row.gpu is None else row.gpu,
                row.value or 0.0,
                row.unit,
                row.better,
                peers=[other for other in nodes if other != node] or None,
                device=None
                if row.gpu is None
                else {"kind": "gpu", "model": row.model or "GPU", "index": row.gpu},
                notes={"adapter": row.adapter} if row.adapter else None,
                repeat=row.repeat,
            )
