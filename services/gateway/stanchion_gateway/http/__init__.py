"""The HTTP server: routes, access, streaming, and the page at `/`."""
