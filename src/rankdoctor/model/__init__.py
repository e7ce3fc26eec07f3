"""Frozen data shared by every layer: evidence in, report out."""
