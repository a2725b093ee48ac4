"""The command line: flags in, one call, output out. Heavy imports wait inside the commands."""

from sb.cli.app import main

__all__ = ["main"]
