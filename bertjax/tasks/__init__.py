"""One file for each kind of task, with its head."""
