"""Runs a body as ordinary Python, program by program, so that `print` and a debugger see real values.

The body is never traced. Its grid, block positions and `init` come from a Program that has one `python` op in its place.
"""
