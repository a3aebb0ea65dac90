"""Playing a policy and baseline controllers over scenarios, and reporting their signals."""
