"""Runs a module's `case_*` functions in one process on the simulated driver, which no process can unload."""

import ctypes
import importlib
import sys
import traceback
from pathlib import Path

import pytest
from launching import launch

sys.path.insert(0, str(Path(__file__).parents[1] / "gpu"))


def simulated_gpu(build):
    from kit_simulated import SimulatedGpu

    return SimulatedGpu(Path(build, "test/sim/libcuda.so.1"))


class _Counts(ctypes.Structure):
    """The start of test/sim/sim.h's `struct sim_counts`, with room for the rest."""

    _NAMES = "contexts streams events registrations allocations calls violations inits pins pinned_bytes "
    _NAMES += "device_allocations copies pageable_copies bytes_to_host"
    _fields_ = (*((name, ctypes.c_int64) for name in _NAMES.split()), ("rest", ctypes.c_int64 * 64))


def counts(gpu):
    found = _Counts()
    gpu.driver.sim_count(ctypes.byref(found))
    return found


def _cases_of(module):
    return [name.removeprefix("case_") for name in vars(sys.modules[module]) if name.startswith("case_")]


def _run(_rank, module, build, folder):
    functions, gpu, outcomes = vars(importlib.import_module(module)), simulated_gpu(build), {}
    for case in _cases_of(module):
        try:
            functions[f"case_{case}"](gpu, f"{folder}/{case}")
            outcomes[case] = "a rule of CUDA's was broken" if counts(gpu).violations else ""
        except BaseException:
            outcomes[case] = traceback.format_exc()
    return outcomes


def cases_as_a_test(module):
    """Call it below the module's last case."""
    outcomes = {}

    @pytest.mark.parametrize("case", _cases_of(module))
    def test(build, tmp_path, case):
        if not outcomes:
            outcomes.update(launch(1, _run, module, build, tmp_path, backend=None)[0])
        assert not outcomes[case], outcomes[case]

    return test
