"""What `distlab watch` needs in order to run a job again after each edit."""
