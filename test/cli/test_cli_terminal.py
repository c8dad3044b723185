"""What people see: progress, escaping, help, the manual and completion."""

import contextlib
import os
import pty
import re
import shlex
import shutil
import subprocess

import pytest
from folders import PROJECT, make_folder, make_model

COMMANDS = re.findall(r"\w+", "save restore follow ls inspect verify diff cp prune pin unpin rm doctor bench")
FIGURES = r"\d+% of 11\.7 MiB, [\d.]+ [KM]iB/s, [\d.]+s left"


@pytest.fixture
def slow_restore(cli, bucket, tmp_path, out):
    cli("save", make_model(tmp_path / "in", rows=3000), f"s3://{bucket}", "--step", 1, "--compress", "off")
    return ["restore", f"s3://{bucket}", out, "--limit-rate", "6MiB"]


def test_a_terminal_gets_a_bar(start, slow_restore):
    screen, terminal = pty.openpty()
    process = start(*slow_restore, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while more := stream.read(4096):
            shown += more
    assert process.wait() == 0
    assert re.search(rf"\rrestoring \[=+ *\] {FIGURES}", shown.decode())
    assert shown.endswith(b"\r\x1b[K")


def test_a_log_gets_plain_lines(cli, slow_restore):
    assert re.fullmatch(rf"(restoring: {FIGURES}\n)+", cli(*slow_restore, "--json").stderr)


def test_quiet_prints_nothing(cli, model, root, out):
    for command in (["save", model, root, "--step", 1], ["restore", root, out], ["prune", root, "--keep", 1]):
        done = cli(*command, "-q")
        assert done.stdout + done.stderr == ""


def test_control_characters_in_names_are_escaped(cli, tmp_path, root, out):
    name = "é\x1b[2J\r\x9b\u202e" + os.fsdecode(b"\xff")
    escaped = r"é\x1b[2J\x0d\xc2\x9b\xe2\x80\xae\xff"
    cli("save", make_folder(tmp_path / "in", {name: b"x", "two\nlines": b""}), root, "--step", 1)
    shown = cli("inspect", root, env={"LC_ALL": "C"}).stdout
    assert escaped in shown
    assert r"two\x0alines" in shown
    assert cli("inspect", root, "--json").stdout.isascii()
    make_folder(out, {"two\nlines": b""})
    assert r"two\x0alines" in cli("restore", root, out, status=1).stderr
    (out / "two\nlines").rename(out / name)
    assert escaped in cli("restore", root, out, status=1).stderr


def test_help_has_examples_that_parse(cli):
    overview = cli("--help").stdout
    assert re.findall(r"^  (\w+)  ", overview, re.M) == COMMANDS
    assert cli(status=2).stderr == overview
    assert re.fullmatch(r"s3ckpt \d+\.\d+\.\d+\n", cli("--version").stdout)
    for command in COMMANDS:
        text = cli("help", command).stdout
        examples = re.findall(rf"^  s3ckpt ({command} [^|\n]*)", text, re.M)
        assert examples
        assert max(map(len, (text + overview).splitlines())) <= 80
        for example in examples:
            assert cli(*shlex.split(example), "--help").stdout == text


@pytest.mark.parametrize("page", ["docs/command.md", "tools/s3ckpt.1"])
def test_the_manuals_have_exactly_the_options_of_the_help(cli, page):
    def options(text):
        return set(re.findall(r"--[a-z][a-z-]*", text))

    helps = "".join(cli(*command, "--help").stdout for command in [[], *([name] for name in COMMANDS)])
    assert options((PROJECT / page).read_text().replace("\\-", "-")) == options(helps)


def test_the_man_page_formats_without_warnings():
    if not shutil.which("groff"):
        pytest.skip("groff is not installed")
    done = subprocess.run(
        ["groff", "-man", "-ww", "-z", PROJECT / "tools/s3ckpt.1"], capture_output=True, check=True
    )
    assert done.stderr == b""


def test_completion(build, save_steps, root):
    def complete(*words):
        script = '. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _s3ckpt; echo "${COMPREPLY[@]}"'
        command = ["bash", "-c", script, PROJECT / "tools/s3ckpt.bash", build / "bin/s3ckpt", *words]
        return subprocess.check_output(command, text=True).split()

    save_steps(root, 9, 10, 100)
    assert complete("") == COMMANDS
    assert complete("ls", "--request-payer", "") == ["requester"]
    assert complete("--region", "ls", "p") == ["prune", "pin"]
    assert complete("prune", "--keep-") == ["--keep-every", "--keep-within", "--keep-best"]
    assert complete("ls", "--end") == ["--endpoint-url"]
    assert complete("save", "--compress", "o") == complete("save", "--compress", "=", "o") == ["on", "off"]
    assert complete("restore", root, "out", "--step", "1") == ["10", "100"]
