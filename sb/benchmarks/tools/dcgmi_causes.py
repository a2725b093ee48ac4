"""Whose fault a message of DCGM's describes. DCGM says Fail for a setting as for a broken GPU."""

from __future__ import annotations

import re

from sb.benchmarks.tools.dcgmi_report import Message
from sb.results.records import Cause

# The numbers are those of dcgm_errors.h. Tables and older JSON give only the words.
_SETUP_CODES = {18, 20, 21, 22, 23, 24, 25, 26, 28, 29, 48, 55, 56, 60, 68, 72, 73, 78, 89, 90, 91, 96, 108}
_SETUP = re.compile(
    r"persistence mode|(deny|black)list|graphics (context|process)|environment variable|permission"
    r"|could not be accessed|cannot open lib|number of devices NVML|connect\w* to the (specified )?host"
    r"|host ?engine|(couldn't|cannot|unable to) allocate|out of memory|enforced power limit"
    r"|ECC is not enabled"
    r"|fabric ?manager\b[^.]*\bnot\b|already running|homogeneous|driver (major )?version|recommended driver"
    r"|DCGM is paused|(invalid|bad) parameter|while MIG|MIG (mode|configuration)|other processes",
    re.IGNORECASE,
)
_HARDWARE = re.compile(
    r"uncorrectable|uncontained|double-bit|row remapping|rows were remapped|retired page|page retirements"
    r"|corrupt|SRAM|fallen off|GPU is lost|faulty memory|mismatch was detected|miscompare",
    re.IGNORECASE,
)
# A call that failed is as often a bug, or a test that was stopped, as a fault.
_UNCLEAR_CODES = {1, 2, 11, 19, 27, 32, 37, 44, 47, 49, 51, 53, 54, 59, 64, 65, 66, 67, 82, 92, 93, 97}
_UNCLEAR = re.compile(
    r"error (using|calling) \w+ API|API call|internal error|could not query|cannot reliably read|aborted"
    r"|unable to (generate|get|find)|CUDA context|error getting",
    re.IGNORECASE,
)


def cause_of(message: Message, otherwise: Cause) -> Cause:
    if message.code in _SETUP_CODES:
        return "setup"
    if _HARDWARE.search(message.text) and not re.search("could not query|error getting", message.text, re.I):
        return "hardware"
    if _SETUP.search(message.text):
        return "setup"
    return "unknown" if message.code in _UNCLEAR_CODES or _UNCLEAR.search(message.text) else otherwise
