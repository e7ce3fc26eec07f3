"""Runs the causes on evidence and orders what they find."""
