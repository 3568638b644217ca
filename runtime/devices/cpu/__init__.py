"""The CPU back end at run time: an artifact's shared library and its threads."""
