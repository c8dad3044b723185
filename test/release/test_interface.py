"""The public interface stays what programs were built against."""

import pytest
from build_native import HEADER
from interface import breaks, describe, recorded
from outside import run


def test_nothing_recorded_has_changed_and_everything_is_recorded():
    current = describe(HEADER.read_text())
    assert breaks(recorded(), current) == []
    assert current == recorded(), "run `make freeze` to record the additions"


def after(old, new):
    header = HEADER.read_text()
    assert old in header
    return breaks(describe(header), describe(header.replace(old, new, 1)))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("s3ckpt_flush(", "s3ckpt_drain(", "function s3ckpt_flush"),
        ("s3ckpt_job *job, double seconds", "s3ckpt_job *job, float seconds", "function s3ckpt_job_wait"),
        ("S3CKPT_COMPRESS_ON,", "S3CKPT_COMPRESS_FAST, S3CKPT_COMPRESS_ON,", "constant S3CKPT_COMPRESS_ON"),
        ("int coordinator;", "int64_t coordinator;", "member s3ckpt_options.coordinator"),
        ("bool maximize;", "bool maximize; bool more;", "member s3ckpt_policy.more"),
        ("uint64_t nans, infinities;", "uint64_t nans, infinities, zeros;", "size s3ckpt_norms"),
        ("S3CKPT_LATEST INT64_C(-1)", "S3CKPT_LATEST INT64_C(-2)", "macro S3CKPT_LATEST"),
    ],
)
def test_a_break_is_caught(old, new, named):
    assert any(problem.startswith(named) for problem in after(old, new))


def test_growth_at_the_end_is_no_break():
    assert after("} s3ckpt_options;", "int64_t more; } s3ckpt_options;") == []


@pytest.mark.parametrize(("library", "flags"), [("libs3ckpt.so", ["--dynamic"]), ("libs3ckpt.a", [])])
def test_exactly_the_headers_functions_are_exported(prefix, library, flags):
    listed = run("nm", "--extern-only", "--defined-only", *flags, library, cwd=prefix / "lib")
    symbols = [line.split() for line in listed.splitlines()]
    # The version is a symbol too, of kind A.
    exported = {words[2].split("@")[0] for words in symbols if len(words) == 3 and words[1] != "A"}
    assert exported == {name.split()[1] for name in recorded() if name.startswith("function ")}


@pytest.mark.parametrize("compiler", ["cc -x c -std=c99", "c++ -x c++ -std=c++11"])
def test_the_header_compiles_alone(installed, tmp_path, compiler):
    (tmp_path / "version").write_text(
        "#include <s3ckpt.h>\n#include <stdio.h>\nint main(void) { return puts(s3ckpt_version()) < 0; }\n"
    )
    build = f"{compiler} -pedantic -Wall -Wextra -Werror version $(pkg-config --cflags --libs s3ckpt)"
    printed = run(
        "sh", "-c", f"{build} && ./a.out && pkg-config --modversion s3ckpt", cwd=tmp_path, env=installed
    )
    library, package = printed.split()
    assert library == package
    assert f'S3CKPT_VERSION "{library}"' in HEADER.read_text()
