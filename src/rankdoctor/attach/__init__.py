"""Looks at a live job that was started without the guard. Nothing here writes to the job or signals it."""
