"""Finds faults in scripts and launch files by reading them. Nothing here imports or runs what it reads."""
