"""What the hunt and the audit share: the clusters worth trying, and when two findings are one bug."""
