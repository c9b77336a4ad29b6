#!/usr/bin/env python3
"""Exits with 0 if this container's service is healthy. `docker inspect` shows what it prints."""

import os
import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(os.environ["STANCHION_PROBE_PORT"]))
try:
    connection.request("GET", "/health")
    response = connection.getresponse()
except OSError as error:
    sys.exit(str(error))
print(response.read().decode())
sys.exit(response.status != 200)
