"""Reading a spec from YAML, `extends` and overrides, and explaining what is wrong with it."""
