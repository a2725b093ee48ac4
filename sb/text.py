"""Read the text that people write, and write text for people."""

from __future__ import annotations

import gzip
import json
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from sb.errors import UsageError

# Word processors and web pages leave these characters in pasted text.
_PASTED = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None, "\ufeff": None})
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CODE_FENCE = re.compile(r"(\s*)```[\w-]* *(\n.*\n) *```\s*", re.DOTALL)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
_GZIP = b"\x1f\x8b"
_MOST_UNPACKED = 256 << 20  # A small file can unpack to more than the memory holds.
_YES = ("true", "t", "yes", "y", "on", "1")
_NO = ("false", "f", "no", "n", "off", "0")
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def user_path(name: str | Path) -> Path:
    """Return the path with `~` expanded. Unlike pathlib, do not raise for an unknown user."""
    return Path(os.path.expanduser(name))


def _decode_unicode(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def read_unicode_text(
    path: Path,
    what: str,
    *,
    crashed: bool = False,
    most_bytes: int | None = None,
    returns: bool = False,
    decode: Callable[[bytes], str] = _decode_unicode,
) -> str:
    """Return a file's text, gzipped or not, without colours and with plain line ends.

    This is for code that runs on nodes. On the control machine use `sb.user_files.read_text`, which also
    reads Windows-1252. With `crashed`, runs of NUL bytes, which a crash leaves in a file, become line ends.
    With `returns`, a carriage return within a line is kept.
    """
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(_GZIP):
                most_bytes = most_bytes or _MOST_UNPACKED
                data = gzip.GzipFile(fileobj=file).read(most_bytes + 1)
            else:
                data = file.read(most_bytes + 1 if most_bytes else -1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UsageError(f"{path}: this gzipped {what} is cut off or damaged; copy it again") from None
    except FileNotFoundError:
        raise UsageError(f"{path}: no such {what}{_similar_file(path)}") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot read the {what}: {error.strerror}") from None
    if most_bytes and len(data) > most_bytes:
        raise UsageError(f"{path}: over {size(most_bytes)}, too large for a {what}; is it the right file?")
    text = re.sub("\0+", "\n", decode(data)) if crashed else decode(data)
    if "\0" in text:
        raise UsageError(f"{path}: this is not a text file; save the {what} as plain UTF-8 text")
    text = _COLOUR.sub("", text.translate(_PASTED)).rstrip("\x1a")
    text = re.sub(r"(?<!\r)\r+\n" if returns and "\n" in text else r"\r+\n?", "\n", text)
    # Text that is copied from a chat may have a code fence around it. Its lines keep their numbers.
    fenced = _CODE_FENCE.fullmatch(text)
    return fenced[1] + fenced[2] if fenced else text


def as_truth(value: object) -> bool | None:
    """Return True or False for the usual spellings of yes and no, and None for anything else."""
    word = str(value).strip().lower()
    return True if word in _YES else False if word in _NO else None


def _similar_file(path: Path) -> str:
    try:
        return did_you_mean(path.name, (sibling.name for sibling in path.parent.iterdir()))
    except OSError:
        return ""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return the end of a message that suggests the nearest known word, or an empty string."""
    import difflib

    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"; did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def regex_mistake(pattern: str) -> str | None:
    """Return why a user's regular expression does not compile, or None if it does."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns about patterns such as `[[`.
            re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        return f"'{pattern:.200}' is not a regular expression ({error}); put \\ before a literal symbol"
    return None


def json_advice(text: str) -> str:
    """Return the start of a message about invalid JSON, if the text has one of the usual mistakes."""
    bare = re.sub(r'"(?:[^"\\\n]|\\.)*"', '""', text)
    if re.search(r"//|/\*|#", bare):
        return "remove the comments, which JSON does not allow; "
    if re.search(r",\s*[}\]]", bare):
        return "remove the comma after the last item; "
    if re.search("['\u2018\u2019\u201c\u201d]", bare):
        return "put names in straight double quotes; "
    return ""


def printable(text: str) -> str:
    """Remove escape sequences, and replace control characters, so that the text cannot control a terminal."""
    return _CONTROL.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", re.sub(r"\r\n?", "\n", text)))


def last_lines(text: str, count: int, width: int = 400) -> list[str]:
    lines = [line.rstrip()[:width] for line in printable(text).split("\n") if line.strip()]
    return lines[-count:]


def natural_key(name: str) -> list[tuple[int, str]]:
    """Return a key that sorts gpu2 before gpu10."""
    parts = re.split(r"([0-9]+)", name)
    return [(int(part), part) if index % 2 else (0, part) for index, part in enumerate(parts)]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[str], most: int = 4) -> str:
    """List the first few names, as in 'a, b, c, d and 508 more'."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def seconds_in(text: str) -> float | None:
    """Return the seconds in '90s' or '1h30m', or None if there is no unit or the time is 0."""
    spans = re.findall(_SPAN, text.lower()) if re.fullmatch(f"(?:{_SPAN})+", text.lower().strip()) else []
    return sum(float(number) * _SECONDS[unit[0]] for number, unit in spans) or None


def duration(seconds: float) -> str:
    """Format a length of time as '45s', '12m 5s' or '8h'."""
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    parts = [(hour, "h"), (minute, "m"), (0 if hour else second, "s")]
    return " ".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


def bytes_in(text: str) -> int | None:
    """Read a size such as 4096, 64K or 1.5 GiB, in binary units."""
    if re.fullmatch(r"\d{1,20}", text):
        return int(text)
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(?:i?B)?|B)", text, re.IGNORECASE)
    return int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper())) if found else None


def size(count: float) -> str:
    """Format a number of bytes in binary units."""
    power = max(0, min(4, (int(count).bit_length() - 1) // 10))
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
