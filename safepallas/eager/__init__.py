"""Runs a body as ordinary Python, program by program, so that `print` and a debugger see real values.

The body is never traced. Its Program has a `python` op in its place. When that op runs, each primitive that the body
binds goes at once through the importer, masking, the checks of padding and bounds, and the CPU runtime's rules.
"""
