"""The only code that runs inside a training process. Standard library only."""
