"""`sb`'s control side in the test's own process, which saves importing it anew. Workers are as real as ever."""

import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from sb.cli import main
from tests.support.cli import Done, Sb


class InProcess(Sb):
    @classmethod
    def like(cls, sb):
        return cls(sb.folder, sb.env, sb.started)

    def apart(self, *arguments, **env):
        """In a process of its own, for a test about imports, the locale or the like."""
        return super().__call__(*arguments, **env)

    def __call__(self, *arguments, **env):
        out, err = io.StringIO(), io.StringIO()
        with (
            pytest.MonkeyPatch.context() as change,
            patch.dict(os.environ, {**self.env, **env}, clear=True),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            change.chdir(self.folder)
            change.setattr(sys, "argv", ["sb", *map(str, arguments)])
            with pytest.raises(SystemExit) as ended:
                main()
        return Done(ended.value.code or 0, out.getvalue(), err.getvalue(), self.folder / "out")

    def run(self, benchmarks, *arguments, **section):
        return self("run", "-c", self.config(benchmarks, **section), "--output-dir", "out", *arguments)
