"""Checks of what ranks did to files."""
