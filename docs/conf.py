"""Sphinx's settings for the site that `make docs` builds."""

import re

project = html_title = "splinterjax"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = False
myst_heading_anchors = 3
smartquotes = False  # docstrings quote the strings that a caller types
default_role = "code"
autodoc_default_options = {"members": True, "exclude-members": "to_tensors, from_tensors"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_numpy_docstring = False
toc_object_entries_show_parents = "hide"


def _skip_fields(app, what, name, member, skip, options):
    """A class's docstring describes its fields, so a named tuple's own entries say nothing."""
    return True if (member.__doc__ or "").startswith("Alias for field number") else None


def _keep_stars(app, what, name, member, options, lines):
    """The star of a shape such as (*batch, dim) starts no emphasis. Code is left as it is."""
    star = r"(`[^`]*`|^ *(?:>>>|\.\.\.) .*)|(?<=[( ])\*(?=\w+[,)])"
    lines[:] = [re.sub(star, lambda found: found[1] or r"\*", line) for line in lines]


def _give_no_type(app, what, name, member, options, lines):
    """Napoleon takes all before the first colon of a property or a result for its type."""
    if what in ("property", "attribute") and lines and lines[0]:
        lines[0] = f": {lines[0]}"
    for place, line in enumerate(lines[:-1]):
        if line in ("Returns:", "Yields:"):
            lines[place + 1] = f"    : {lines[place + 1].lstrip()}"


def _hide_lambdas(app, what, name, member, options, signature, result):
    return signature and signature.replace("<function <lambda>>", "..."), result


def setup(app):
    app.connect("autodoc-process-docstring", _give_no_type, priority=100)
    app.connect("autodoc-process-signature", _hide_lambdas)
    app.connect("autodoc-process-docstring", _keep_stars)
    app.connect("autodoc-skip-member", _skip_fields)
