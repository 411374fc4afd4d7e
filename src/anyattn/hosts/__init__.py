"""Adapters for the libraries and programs that call attention. They translate arguments and nothing else."""
