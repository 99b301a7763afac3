"""Turns the jaxpr of a kernel's body into the ops of a Program."""
