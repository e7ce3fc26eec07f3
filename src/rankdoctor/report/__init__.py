"""Shows a report: terminal, JSON and manual pages."""
