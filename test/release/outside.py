"""Running things as a user would, with no help from the checkout."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def run(*command, cwd, env=None):
    variables = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "S3CKPT_BUILD")
    }
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=variables | (env or {}),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def steps_in(command, root, **where):
    return [item["step"] for item in json.loads(run(command, "ls", root, "--json", **where))]


def main_job(command, root, folder, env):
    """Saves four steps, keeps three, and gets the last one back."""
    (folder / "model").mkdir()
    file = folder / "model/model.safetensors"
    header = json.dumps({"w": {"dtype": "F32", "shape": [500, 300], "data_offsets": [0, 600_000]}}).encode()
    for step in (9, 10, 100, 1000):
        file.write_bytes(len(header).to_bytes(8, "little") + header + random.Random(step).randbytes(600_000))
        run(command, "save", "model", root, "--step", step, "--keep", 3, cwd=folder, env=env)
    assert steps_in(command, root, cwd=folder, env=env) == [10, 100, 1000]
    run(command, "restore", root, "back", cwd=folder, env=env)
    assert (folder / "back/model.safetensors").read_bytes() == file.read_bytes()


def incremental_job(command, root, folder, env):
    """Saves two incremental steps, follows them, and copies the second so that it stands alone."""

    def result(*arguments):
        return json.loads(run(command, *arguments, "--json", cwd=folder, env=env))

    files = {"frozen": random.Random(0).randbytes(7 << 20)}
    (folder / "tuned").mkdir()
    for step in (1, 2):
        files["adapter"] = random.Random(step).randbytes(100_000)
        for name, content in files.items():
            (folder / "tuned" / name).write_bytes(content)
        result("save", "tuned", root, "--step", step, "--incremental")
        assert result("follow", root, "followed", "--until", step)["step"] == step
        assert {name: (folder / "followed" / name).read_bytes() for name in files} == files
    second = result("ls", root)[1]
    assert second["needs"] == ["1steps"]
    assert second["stored_bytes"] < 2 << 20
    for source, copy in ((root, f"{root}-copy"), (f"{root}-copy", "copy")):
        assert result("cp", source, copy)[0]["made_to_stand_alone"] == (source == root)
        assert result("diff", root, copy) == []
    result("restore", "copy", "copied")
    assert {name: (folder / "copied" / name).read_bytes() for name in files} == files


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (CHECKOUT / page).read_text(), re.MULTILINE | re.DOTALL)
