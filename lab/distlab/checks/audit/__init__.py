"""Makes one result of an audit's runs: the first, those on other clusters, and those from a cold start."""
