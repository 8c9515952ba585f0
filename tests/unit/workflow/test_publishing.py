"""Replacing a result that has a fixed name."""

import pytest

from cavcore.io.integrity import Stamp
from cavcore.workflow.publishing import Publisher


@pytest.mark.parametrize(("old_content", "expected"), [("new", []), ("edited", ["edited"])])
def test_a_file_without_a_stamp_is_kept_unless_it_equals_its_replacement(
    tmp_path, old_content, expected
):
    (tmp_path / "report.html").write_text(old_content)
    publisher = Publisher(tmp_path)
    with publisher.write_result("report.html", Stamp(key="k", shows={})) as path:
        path.write_text("new")
    kept_paths = publisher.prune_backups(publisher.list_backups())
    assert [path.read_text() for path in kept_paths.values()] == expected
    assert list(tmp_path.glob("outdated/*")) == list(kept_paths.values())
