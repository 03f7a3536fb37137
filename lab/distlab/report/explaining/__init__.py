"""What `distlab explain` and the manual say about each kind of finding. No other command imports this."""
