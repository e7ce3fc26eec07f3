"""Follows batch and shell scripts far enough to see how they launch a job."""
