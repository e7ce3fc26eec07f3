"""Reads what a job printed."""
