"""`evaluation`: with the same weights, a job publishes the same results on one rank as on several."""
