"""File names that are derived from the user's names."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from cavcore.utils.digests import make_slug


@given(st.lists(st.text() | st.text("aA./ "), min_size=2, max_size=2, unique=True))
def test_distinct_names_give_safe_and_distinct_slugs(names):
    slugs = [make_slug(name) for name in names]
    assert slugs[0].lower() != slugs[1].lower()
    assert all(Path(slug).name == slug and slug[0] not in ".-" and slug.isascii() for slug in slugs)
