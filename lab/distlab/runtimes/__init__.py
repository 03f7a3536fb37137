"""Where nodes come from. A runtime makes them on a network, hands over a stream to each, and removes them."""
