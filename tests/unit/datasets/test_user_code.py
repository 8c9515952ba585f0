"""Importing the user's functions."""

import os
import py_compile
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

from cavcore.datasets.user_code import UserCode


def call_function(reference):
    with UserCode() as code:
        return code.import_function("model.name", reference)()


def test_a_reference_may_start_with_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("model.py").write_text("def build(): return 7")
    assert call_function("~/model.py:build") == 7


def test_a_stale_bytecode_cache_is_ignored():
    Path("model.py").write_text("from settings import VALUE\ndef build(): return VALUE")
    (source := Path("settings.py")).write_text("VALUE = 1")
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    assert call_function("model.py:build") == 1
    status = source.stat()
    source.write_text("VALUE = 2")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert call_function("model.py:build") == 2


def test_nested_contexts_restore_the_import_system():
    Path("model.py").write_text("def build(): return 7")
    expected = SourceFileLoader.get_code, list(sys.path)
    with UserCode() as code:
        code.import_function("model.name", "model.py:build")
        outer_get_code = SourceFileLoader.get_code
        call_function("model.py:build")
        assert SourceFileLoader.get_code is outer_get_code
    assert (SourceFileLoader.get_code, sys.path) == expected
    assert "cavcore_user_model" not in sys.modules
