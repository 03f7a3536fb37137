"""What the lab, the agents and the probes tell each other. It needs only the standard library."""
