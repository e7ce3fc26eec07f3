"""Turns files into evidence."""
