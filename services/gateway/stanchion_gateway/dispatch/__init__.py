"""The side of the gateway that faces the bus: it sees every sequence through to its end."""
