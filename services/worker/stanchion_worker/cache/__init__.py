"""Which blocks hold which prefixes. The keys and values themselves are a backend's."""
