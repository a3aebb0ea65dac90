"""A new process for each run of a stage, so that no stage sees what training or another stage left behind."""
