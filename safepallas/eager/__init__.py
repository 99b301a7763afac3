"""Runs a body as ordinary Python, program by program, so that `print` and a debugger see real values.

The body is never traced. Its grid, block positions and `init` come from a Program with a `python` op in its place.
"""
