"""What every service stands on: its life on the bus, its peers, its probes and its port."""
