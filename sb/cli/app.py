"""Define the `sb` command, and turn a user's mistake into a message and an exit code."""

from __future__ import annotations

import atexit
import gc
import sys
from typing import Annotated

import typer

from sb import __version__
from sb.cli import accept, benchmark, deploy, node, options, result, run
from sb.cli.argparse_compat import Command
from sb.cli.output import print_errors, print_json, print_warnings, wants_json
from sb.cli.streams import survive_closed_pipes
from sb.errors import Exit, UsageError

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # At Python's 700, collecting takes a tenth of the start.

# Without Rich's markup, help needs none of Rich, which would double the time that it takes.
app = typer.Typer(
    name="sb",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command(cls=Command)(accept.accept)
app.command(cls=Command)(deploy.deploy)
app.command(cls=Command)(run.run)
app.command("exec", cls=Command)(run.exec_)
app.add_typer(benchmark.app, name="benchmark")
app.add_typer(node.app, name="node")
app.add_typer(result.app, name="result")


@app.callback(invoke_without_command=True)
def root(
    ctx: typer.Context,
    wants_version: Annotated[bool, typer.Option("--version", "-v", help="Show the version.")] = False,
    _: options.Ignored = False,
) -> None:
    """Accept and benchmark GPU clusters. 'sb run' alone measures this machine."""
    if wants_version:
        print(f"sb {__version__}")
        raise typer.Exit
    if ctx.invoked_subcommand is None:
        print(ctx.get_help())


@app.command(cls=Command)
def version(output: options.Output = None, _: options.Ignored = False) -> None:
    """Show the version."""
    if wants_json(output):
        print_json(__version__)
    else:
        print(__version__)


@app.command("help", hidden=True)
def help_(ctx: typer.Context) -> None:
    print(ctx.find_root().get_help())


def main() -> None:
    survive_closed_pipes()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Otherwise Python scans and frees every object before it exits.
    try:
        try:
            app(prog_name="sb")
        finally:
            sys.stdout.flush()  # Python's own last flush would fail with a traceback.
    except UsageError as error:
        print_warnings(*error.warnings)
        print_errors(*error.problems)
        sys.exit(Exit.USAGE)
    except OSError as error:
        print_errors(f"{error.filename or 'cannot continue'}: {error.strerror or error}")
        sys.exit(Exit.INCOMPLETE)
