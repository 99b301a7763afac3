"""One family of faults a file. Each check raises what tracing can find, and leaves a guard for what data decides."""
