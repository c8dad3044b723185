"""Our CUDA and NCCL declarations, and the example, against the real toolkit where there is one."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from fault_proxy import FaultProxy

ROOT = Path(__file__).resolve().parents[2]
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
TYPE_HEADERS = ["lib/device/cuda_types.h", "lib/group/nccl_types.h", "test/sim/trainer_types.h"]
CALL_HEADERS = ["lib/device/cuda_calls.h", "lib/group/nccl_calls.h", "test/sim/trainer_calls.h"]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def need(*places):
    found = next((Path(place) for place in places if Path(place).exists()), None)
    return found or pytest.skip(
        f"{places[0]} is missing: install the CUDA toolkit and NCCL, or set CUDA_HOME"
    )


def header(name):
    return need(TOOLKIT / "include" / name, f"/usr/include/{name}", f"/usr/local/include/{name}")


def includes(headers):
    return "".join(f'#include "{name}"\n' for name in headers)


def without_comments(headers):
    return re.sub(r"/\*.*?\*/", "", "".join((ROOT / name).read_text() for name in headers), flags=re.S)


def call_names():
    return re.findall(r"X\((?:[^,]*, )??((?:cu|nccl)[A-Z]\w+)(?<!_t),", without_comments(CALL_HEADERS))


@pytest.fixture
def real_headers():
    return [header("cuda.h"), header("nccl.h")]


@pytest.fixture
def compile_and_run(tmp_path):
    def go(source):
        (tmp_path / "check.c").write_text("#include <stdio.h>\n" + source)
        folders = [f"-I{folder}" for folder in (ROOT, ROOT / "lib", TOOLKIT / "include")]
        run("cc", "-std=gnu11", *folders, tmp_path / "check.c", "-o", tmp_path / "check")
        return run(tmp_path / "check").splitlines()

    return go


def test_constants_and_layouts_equal_the_real_ones(real_headers, compile_and_run):
    text = without_comments(TYPE_HEADERS)
    facts = re.findall(r"(\w+) = \d+", text)
    facts += [f"sizeof({name})" for name in re.findall(r"\b((?:CU|nccl)\w+);", text)]
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", text, flags=re.S):
        for member in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            facts += [f"offsetof({name}, {member})", f"sizeof((({name} *)0)->{member})"]
    assert len(facts) > 130
    main = "int main(void) {" + "".join(f'printf("{f} %lld\\n", (long long){f});' for f in facts) + "}"
    assert compile_and_run(includes(TYPE_HEADERS) + main) == compile_and_run(includes(real_headers) + main)


def test_prototypes_equal_the_real_ones_and_names_are_the_current_abi(real_headers, compile_and_run):
    lines = compile_and_run(
        includes(real_headers + CALL_HEADERS)
        + """
        #define TEXT(name) #name
        #define TYPED(result, name, ...) printf("%s %d\\n", TEXT(name), \\
            __builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)));
        #define CUDA(name, ...) TYPED(CUresult, name, __VA_ARGS__)
        int main(void) {
            CUDA_CALLS(CUDA) NEWER_CUDA_CALLS(CUDA) TRAINER_CUDA_CALLS(CUDA)
            NCCL_CALLS(TYPED) TRAINER_NCCL_CALLS(TYPED)
        }
        """
    )
    # cuda.h renames a call whose ABI has changed, so a name that comes back different is an old one.
    names = call_names()
    assert len(names) > 50
    assert sorted(lines) == sorted(f"{name} 1" for name in names)


def test_every_error_that_cuda_h_calls_fatal_counts_as_a_dead_context(compile_and_run):
    described = re.findall(
        r"/\*\*((?:(?!\*/).)*)\*/\s*(CUDA_ERROR_\w+)\s*=", header("cuda.h").read_text(), re.S
    )
    fatal = [name for text, name in described if re.search(r"terminated[\s*]+and[\s*]+relaunched", text)]
    assert len(fatal) > 10
    source = (ROOT / "lib/device/driver.c").read_text()
    judge = re.search(r"^bool driver_is_dead.*?^}", source, re.S | re.M).group()
    main = "".join(f'if (!driver_is_dead({name})) puts("{name}");' for name in fatal)
    program = includes([header("cuda.h"), "stdbool.h"]) + judge + f"int main(void) {{ {main} }}"
    assert compile_and_run(program) == []


@pytest.mark.parametrize(("library", "prefix"), [("stubs/libcuda.so", "cu"), ("libnccl.so", "nccl")])
def test_the_real_libraries_export_every_name(library, prefix):
    path = need(TOOLKIT / "lib64" / library, f"/usr/lib/{os.uname().machine}-linux-gnu/{library}")
    names = {name for name in call_names() if name.startswith(prefix)}
    assert len(names) > 10
    assert names <= set(run("nm", "-D", "--defined-only", "--format=just-symbols", path).split())


@pytest.mark.parametrize("source", ["test/support/gpu.c", "examples/cuda_nccl.c"])
def test_the_kernels_assemble(source, tmp_path):
    literal = re.search(r'"\.version.*?"\}\\n";', (ROOT / source).read_text(), flags=re.S).group()
    (tmp_path / "kernels.ptx").write_text("".join(re.findall(r'"(.*?)"', literal)).replace("\\n", "\n"))
    run(
        need(TOOLKIT / "bin/ptxas"), "-arch=sm_80", tmp_path / "kernels.ptx", "-o", tmp_path / "kernels.cubin"
    )
    assert (tmp_path / "kernels.cubin").stat().st_size > 0


def test_the_toolkits_stub_counts_as_no_gpu(build, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(need(TOOLKIT / "lib64/stubs/libcuda.so"))
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "S3CKPT_TEST_GPU": "real"}
    assert run(build / "test/gpu_bench", tmp_path, env=env).strip() == (
        "skipped: no CUDA driver: libcuda.so.1 is the toolkit's stub"
    )


@pytest.fixture
def train(real_headers, build):
    """Runs the example, which is linked against the real toolkit, under the simulator."""

    def go(root, ranks, steps, **env):
        env = os.environ | env | {"LD_LIBRARY_PATH": str(build / "test/sim")}
        return run(need(build / "examples/cuda_nccl"), root, ranks, steps, env=env).splitlines()

    return go


def test_the_example_resumes_to_the_same_weights(train, tmp_path):
    straight = train(tmp_path / "straight", 3, 30)
    assert train(tmp_path / "resumed", 3, 15)[0] == "starting at step 0"
    assert train(tmp_path / "resumed", 3, 30) == ["starting at step 10", straight[1]]
    assert train(tmp_path / "resumed", 2, 30) == ["starting at step 30", straight[1]]


def test_the_examples_ranks_download_each_byte_once_as_the_server_sees_it(train, minio, bucket):
    """On up to eight ranks, each reads ahead in every object, which would hide the shared reads here."""
    root, ranks = f"s3://{bucket}/run", 9
    saved = train(root, ranks, 10, **minio.env)
    with FaultProxy(minio.endpoint) as proxy:
        assert train(root, ranks, 10, **minio.env | {"AWS_ENDPOINT_URL": proxy.endpoint})[1] == saved[1]
    fetched = {}
    for request in proxy.requests:
        if request.operation == "GetObject" and "/data/" in request.key:
            first, last = map(int, re.findall(r"\d+", request.headers["range"]))
            fetched.setdefault(request.key, []).append((first, last + 1))
    stored = minio.client.list_objects_v2(Bucket=bucket)["Contents"]
    sizes = {item["Key"]: item["Size"] for item in stored if "/data/" in item["Key"]}
    assert len(sizes) == ranks
    for key, size in sizes.items():
        starts, ends = zip(*sorted(fetched[key]), strict=True)
        assert (*starts, size) == (0, *ends)
