"""Nodes made of Linux namespaces. They need no root, no daemon and no system package."""
