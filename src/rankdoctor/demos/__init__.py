"""Small faulty jobs for `rankdoctor demo`. Each docstring is the demo's description."""
