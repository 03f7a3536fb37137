"""A scenario as a frozen, validated value."""
