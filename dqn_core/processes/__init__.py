"""Starting, talking to and ending child processes, and stopping a run on request."""
