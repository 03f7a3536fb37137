"""History in, findings out. Nothing here touches processes, files or the network."""
