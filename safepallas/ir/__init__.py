"""The Program, and the tools that every pass uses to read and rewrite one."""
