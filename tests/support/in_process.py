"""`sb` without a Python of its own, whose start costs more than most small runs do."""

import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from sb.cli.app import main
from tests.support.cli import Done, Sb


class InProcessSb(Sb):
    """The runner is this process. Workers and ranks are processes as always."""

    def run(self, benchmarks, *arguments, **section):
        if "plugins" in section:  # They would stay imported.
            return super().run(benchmarks, *arguments, **section)
        return self.here("run", "-c", self.config(benchmarks, **section), "--output-dir", "out", *arguments)

    def here(self, *arguments, **env):
        with (
            pytest.MonkeyPatch.context() as changes,
            patch.dict(os.environ, {**self.env, **env}, clear=True),
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()) as err,
        ):
            changes.chdir(self.folder)
            changes.setattr(sys, "argv", ["sb", *map(str, arguments)])
            with pytest.raises(SystemExit) as ending:
                main()
        return Done(ending.value.code, out.getvalue(), err.getvalue(), self.folder / "out")


class AllInProcessSb(InProcessSb):
    """Every command, and not only `run`. `apart` is for a test about imports, the locale or the like."""

    __call__ = InProcessSb.here
    apart = Sb.__call__
