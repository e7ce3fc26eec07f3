"""Lines up the ranks' calls, wherever they were recorded."""
