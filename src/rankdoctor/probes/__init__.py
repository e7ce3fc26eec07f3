"""Looks at live machines: hosts, networks, GPUs and real collectives."""
