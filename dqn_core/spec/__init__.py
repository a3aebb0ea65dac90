"""The spec: a file for each section, `reading/` for YAML and its errors, and what may change on resume."""
