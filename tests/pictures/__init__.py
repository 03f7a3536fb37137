"""Makes the pictures of the README and the manual from a real audit."""
