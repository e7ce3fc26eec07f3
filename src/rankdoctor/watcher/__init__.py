"""Follows a running job's records and turns them into evidence."""
