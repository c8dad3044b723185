"""The README's C and shell examples, as they stand. test/torch runs the PyTorch one."""

import re

import numpy as np
from outside import CHECKOUT, blocks, run, steps_in
from safetensors.numpy import load_file


def test_the_c_example_and_then_the_commands(installed, bucket, tmp_path):
    def example(language, start):
        (text,) = [text for text in blocks("README.md", language) if text.startswith(start)]
        return text.replace("s3://bucket/", f"s3://{bucket}/")

    where, root = {"cwd": tmp_path, "env": installed}, f"s3://{bucket}/run"
    source = example("c", "#include")
    (tmp_path / "train.c").write_text(source)
    run("sh", "-c", re.search(r"cc train\.c.*\)", source)[0] + " -Wall -Wextra -Werror", **where)
    for _ in ("from nothing", "again, with nothing left to do"):
        run("./a.out", **where)
        assert steps_in("s3ckpt", root, **where) == [800, 900, 1000]

    for step in "12":  # These leave the prune something to do. The most recent commit always stays.
        run("s3ckpt", "save", "train.c", root, "--step", step, **where)
    run("sh", "-ec", example("sh", "s3ckpt "), **where)
    assert steps_in("s3ckpt", root, **where) == [2, 800, 900, 1000]
    assert steps_in("s3ckpt", "./run", **where) == [1000]
    weights = load_file(tmp_path / "latest/model.safetensors")["weights"]
    assert weights[0, 0] == 1000
    assert np.count_nonzero(weights) == 1


def test_links_lead_somewhere_and_the_readme_has_every_page():
    pages = sorted(CHECKOUT.glob("docs/*.md"))
    for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
    readme = (CHECKOUT / "README.md").read_text()
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme] == []
