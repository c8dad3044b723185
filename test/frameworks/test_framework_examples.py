import os
import runpy
import sys

import courses
import megatron_on_cpu
import pytest
from outside import CHECKOUT

EXAMPLES = CHECKOUT / "examples/frameworks"


def run_example(name, root, steps):
    if name == "megatron":
        megatron_on_cpu.prepare()
    os.environ["ACCELERATE_USE_CPU"] = "true"
    sys.path.append(str(EXAMPLES))
    sys.argv[1:] = [root, f"--steps={steps}", "--every=1"]
    runpy.run_path(str(EXAMPLES / f"with_{name}.py"), run_name="__main__")


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("deepspeed", 2, 1),
        ("accelerate", 2, 1),
        ("trainer", 2, 1),
        ("peft", 1, 1),
        ("lightning", 2, 2),
        ("megatron", 2, 1),
    ],
)
def test_an_example_resumes(course, name, first, second):
    """A run that started afresh would be refused the steps that exist."""
    course.on(first, run_example, name, course.root, 2)
    assert courses.steps_in(course.root) == [1, 2]
    course.on(second, run_example, name, course.root, 4)
    assert courses.steps_in(course.root) == [2, 3, 4]


def run_kit(root, name):
    courses.use_fsdp_on_cpu()
    os.environ.update(TORCHELASTIC_RUN_ID="kit", GROUP_RANK="0")
    sys.path.append(str(EXAMPLES))
    runpy.run_path(str(CHECKOUT / "test/gpu/resume_frameworks.py"))["main"](root, name)


@pytest.mark.parametrize("name", ["lightning-parallel", "trainer-fsdp"])
def test_the_gpu_kits_check_passes_where_it_can_run_without_one(course, name):
    course.on(2, run_kit, course.root, name)
