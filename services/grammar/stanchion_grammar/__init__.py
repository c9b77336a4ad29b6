"""The grammar service: screens schemas and compiles them in child processes."""
