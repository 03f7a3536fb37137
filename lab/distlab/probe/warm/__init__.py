"""Warm starts: ranks forked from an interpreter that has imported torch already."""
