"""Checks that are run by hand, as scripts."""
