"""Telling operators what needs attention, and when it has ended."""
