"""These tests fail when numba changes a private API that `cavcore.linalg._compat` uses."""

import numba
import numpy as np
from filelock import FileLock

from cavcore.linalg import _compat, simd


def increment(value):
    return value + 1


def test_cpu_features_are_an_llvm_feature_list(monkeypatch):
    monkeypatch.setattr(numba.config, "CPU_FEATURES", None)
    assert all(feature[0] in "+-" for feature in _compat.get_cpu_features().split(",") if feature)
    monkeypatch.setattr(numba.config, "CPU_FEATURES", "+avx2,+fma")
    assert _compat.get_cpu_features() == "+avx2,+fma"


def test_cache_directory_applies_to_one_function(tmp_path):
    global_directory = numba.config.CACHE_DIR
    dispatcher = _compat.jit_with_cache(increment, tmp_path, {})
    assert global_directory == numba.config.CACHE_DIR
    assert dispatcher(1) == 2
    assert list(tmp_path.rglob("*.nbi"))


def test_first_call_compiles_while_holding_both_locks(tmp_path):
    dispatcher, lock, lock_states = numba.njit(increment), FileLock(tmp_path / "lock"), []
    compile_signature = dispatcher.compile

    def record_locks(signature):
        lock_states.append((lock.is_locked, _compat.global_compiler_lock.is_locked()))
        return compile_signature(signature)

    dispatcher.compile = record_locks
    _compat.lock_compilation(dispatcher, lock)
    assert [dispatcher(1), dispatcher(2)] == [2, 3]
    assert lock_states == [(True, True)]
    assert not lock.is_locked


def test_intrinsics_address_array_elements():
    @numba.njit
    def copy_second_row(matrix, out):
        simd.prefetch(matrix, (1, 0))
        simd.store(out, 0, simd.load(matrix, (1, 0)))

    matrix, out = np.arange(2.0 * simd.LANES).reshape(2, -1), np.zeros(simd.LANES)
    copy_second_row(matrix, out)
    np.testing.assert_array_equal(out, matrix[1])
