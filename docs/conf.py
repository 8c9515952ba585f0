"""Sphinx configuration. Build the site with `sphinx-build -W -c docs . site`.

The source directory is the repository root. Pages outside docs/ are therefore read where they are,
and a relative Markdown link resolves to the same page in the site and in the repository.
"""

import cavcore

project = "cavcore"
release = cavcore.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "cavcore/data/README.md",
    "config/README.md",
    "docs/*.md",
]
exclude_patterns = [".*", "results", "site"]  # large directories that Sphinx need not walk

myst_heading_anchors = 3  # resolves links such as page.md#heading, and warns about broken ones
nitpicky = True
# Without network access, types of other libraries cannot be resolved to their documentation.
nitpick_ignore_regex = [(r"py:(class|exc|obj)", r"(?!cavcore\.).*")]

default_role = "literal"  # `name` in a docstring is code, as in Markdown
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings state the types
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"cavcore {release}"
html_extra_path = ["index.html"]  # redirects the root of the site to `root_doc`
html_copy_source = False
html_show_copyright = False
