"""Turns what the run folder has gained into readings. Resuming is only its first call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sb.accept.ledger import Reading, Value
from sb.analysis.verdict.gather import series_and_slot
from sb.results.findings import Finding
from sb.results.folder import FINDINGS, JOBS, RESULTS, RunFolder
from sb.results.records import Attempt, from_line

_Key = tuple[str, int]  # job and attempt


def counts(place: int, attempt: Attempt, since: Mapping[str, int]) -> bool:
    """`since` has, for each repaired node, the place in jobs.jsonl before which it was another machine."""
    return all(place >= since.get(node, 0) for node in attempt.nodes)


class Feed:
    def __init__(self, folder: RunFolder, since: Mapping[str, int]) -> None:
        self._folder, self._since = folder, since
        self._sizes = dict.fromkeys((JOBS, RESULTS, FINDINGS), 0)
        self._attempts = 0

    def news(self) -> Iterator[Reading]:
        attempts: dict[_Key, Attempt] = {}
        for line in self._unread(JOBS):
            if counts(self._attempts, attempt := from_line(Attempt, line), self._since):
                attempts[attempt.job, attempt.attempt] = attempt
            self._attempts += 1
        values, findings = defaultdict(list), defaultdict(list)
        for line in self._unread(RESULTS):
            if (key := (line["job"], line["attempt"])) in attempts and _matters(line):
                values[key].append(_value(line, attempts[key]))
        for line in self._unread(FINDINGS):
            findings[line["job"], line["attempt"]].append((line["node"], from_line(Finding, line)))
        for key, one in attempts.items():
            check = one.job.partition("@")[0]
            outcome = one.status, one.cause, one.reason, one.seconds
            yield Reading(
                check, tuple(one.nodes), *outcome, values[key], findings[key], one.log, one.log_tail or ()
            )

    def _unread(self, name: str) -> Iterator[dict[str, Any]]:
        start, self._sizes[name] = self._sizes[name], (self._folder.path / name).stat().st_size
        return self._folder.lines(name, start)


def _matters(line: Mapping[str, Any]) -> bool:
    """Of the details, only votes and the length of a burn."""
    return not line.get("detail") or "digests" in (line.get("notes") or {}) or line["metric"] == "time"


def _value(line: Mapping[str, Any], attempt: Attempt) -> Value:
    name, slot = series_and_slot(line["benchmark"], line["metric"])
    if slot is None and attempt.suffixes and line["rank"] is not None:
        slot = attempt.suffixes[line["rank"]]
    gpu, shared = (line.get("device") or {}).get("index"), len(attempt.nodes) > 1 and line.get("peers") != []
    better = None if line.get("detail") else line["better"]
    return Value(
        line["node"], name, slot, line["value"], line["unit"], better, gpu, line.get("notes") or {}, shared
    )
