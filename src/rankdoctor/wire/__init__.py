"""What the guard writes and the watcher reads. Standard library only."""
