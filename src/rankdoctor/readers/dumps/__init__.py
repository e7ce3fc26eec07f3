"""Reads the dumps of torch's Flight Recorder."""
