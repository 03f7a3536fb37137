"""What every part needs: errors, paths, counting words and the caller."""
