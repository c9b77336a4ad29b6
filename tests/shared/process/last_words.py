"""A child that answers one byte with one message, and dies."""

import os

from stanchion_shared.process.children import link_to_parent
from stanchion_shared.process.framing import frame

if __name__ == "__main__":
    parent = link_to_parent()
    parent.recv(1)
    parent.sendall(frame("last words"))
    os._exit(1)
