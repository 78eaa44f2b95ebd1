"""The manual as a site that needs no network: `sphinx-build -W -c docs . build/site`, from the top of a clone.

The source folder is the whole clone, so that the pages can link to the README, the changelog and the run files.
"""

import re
import sys
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.util import logging

sys.path.insert(0, str(Path(__file__).resolve().parent / "tools"))
import public

import fipsdask

# Sphinx imports a function's module by the name that users write.
sys.modules |= {"fipsdask.aggregate": fipsdask.aggregate, "fipsdask.figures": fipsdask.figures}

project, release = "fipsdask", fipsdask.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]

root_doc = "docs/index"
include_patterns = ["docs/*.md", "docs/api/*.rst", "README.md", "CHANGELOG.md", "cluster/README.md"]
exclude_patterns = [".*", "build", "fipsdask-demo"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
highlight_language = "none"
smartquotes = False  # text in quotes is often a value to copy

templates_path = [str(Path(public.__file__).with_name("templates"))]
default_role = "py:obj"
autodoc_typehints = "none"
autosummary_context = {
    "public": {f"fipsdask.{name}": public.members(own) for name, own in public.names().items()},
    "results": [own.__name__ for own in public.RESULTS],
}
autosummary_filename_map = {"fipsdask.Plan": "fipsdask.Plan-class"}  # some systems take it for fipsdask.plan
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"fipsdask {release}"
html_math_renderer = "mathml"
html_static_path = ["tools/static"]
html_css_files = ["manual.css"]
html_copy_source = html_show_copyright = html_show_sphinx = False


def as_mathml(writer, node):
    """Write a formula in the form that browsers draw by themselves."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    mathml = convert(node.astext().replace("{aligned}", "{align*}"), display=display)
    if unknown := re.findall(r"\\[A-Za-z]+|<mi>&</mi>", mathml):  # which the converter passes on as text
        logging.getLogger(__name__).warning("A formula has %s, which is not drawn.", unknown[0], location=node)
    writer.body.append(mathml)
    raise nodes.SkipNode


def add_contents(app, name, source):
    """Make the site's sidebar from the lists of links under the headings of the index."""
    if name == root_doc:
        for part in source[0].split("\n## ")[1:]:
            links = re.findall(r"^- \[(.+?)\]\((.+?)\.md\)", part, re.MULTILINE)
            entries = "\n".join(f"{title} <{page}>" for title, page in links)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {part.splitlines()[0]}\n\n{entries}\n```\n"


def link_from_the_top(app, environment, link, text):
    """Let a docstring in any module refer to `Vector` or `readers.flux` as they follow `fd.`."""
    if link.get("refdomain") != "py":
        return None
    name = f"fipsdask.{link['reftarget']}"
    return environment.domains["py"].resolve_xref(environment, link["refdoc"], app.builder, "obj", name, link, text)


def show_examples_as_python(app, tree):
    for example in tree.findall(nodes.doctest_block):
        example["language"] = "pycon"


def setup(app):
    app.add_html_math_renderer("mathml", (as_mathml, None), (as_mathml, None))
    app.connect("source-read", add_contents)
    app.connect("missing-reference", link_from_the_top)
    app.connect("doctree-read", show_examples_as_python)
