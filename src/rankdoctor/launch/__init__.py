"""Starts a job with the guard on, passes signals to it and stops it."""
