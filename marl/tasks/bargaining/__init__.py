"""Bargaining over several issues, by alternating offers."""
