"""The typed front end: from an annotated function and its arguments to a Program."""
