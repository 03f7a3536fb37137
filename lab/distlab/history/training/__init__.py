"""What the ranks did in training. `reading.read_trainees(run)` gives a `trainee.Trainee` for each."""
