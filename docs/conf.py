"""Sphinx's settings. Building the manual executes its notebooks."""

project = "pymc-geode"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "jupyter_execute"]
html_theme = "pydata_sphinx_theme"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 2
autodoc_typehints = "none"
napoleon_use_ivar = True
nb_execution_mode = "force"
nb_execution_raise_on_error = True
nb_execution_timeout = 400
nb_output_stderr = "remove"
