"""The released commit, as `scripts/setup released` builds it. The fixture `released` gives it to any test."""

import os
import subprocess
import sys


class Release:
    def __init__(self, folder):
        self.folder = folder
        self.build = folder / "build"
        #: The variables with which any Python that has cffi imports the released package.
        self.env = {"PYTHONPATH": str(folder / "python"), "PYTHONDONTWRITEBYTECODE": "1"}

    def cli(self, *arguments, status=0, env=None):
        """Runs the released command, which must exit with `status`, and returns the CompletedProcess."""
        return self._run([self.build / "bin/s3ckpt", *arguments], status, env)

    def python(self, source, *arguments, status=0, env=None):
        """The same for Python source, run by this interpreter with the released package."""
        return self._run([sys.executable, "-c", source, *arguments], status, env)

    def _run(self, command, status, env):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env={**os.environ, **self.env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, f"it exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done
