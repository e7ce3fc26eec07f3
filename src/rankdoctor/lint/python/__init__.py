"""Follows Python source for eight imagined ranks at once, and compares the collectives that each would call."""
