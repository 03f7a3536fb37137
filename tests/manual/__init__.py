"""What generates, builds and tests the manual in docs/."""
