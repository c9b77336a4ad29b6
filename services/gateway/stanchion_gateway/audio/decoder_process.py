"""Imports PyAV once, and forks a decoder for each file, which is then ready in a millisecond.

The gateway sends an `Order`, with the file and a socket for the decoder's `Piece`s.
"""

import os
import signal
import socket
import traceback

from stanchion_gateway.audio.decoder_link import PACKED_ORDER, Order
from stanchion_shared.process.children import link_to_parent


def main() -> None:
    os.setsid()  # so that Ctrl-C reaches only the gateway
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps the decoders
    gateway = link_to_parent()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy reads it as it is imported
    from stanchion_gateway.audio.confinement import decode_confined

    while True:
        order, descriptors, _, _ = socket.recv_fds(gateway, PACKED_ORDER.size, 2)
        if not order:
            return
        if os.fork() == 0:
            try:
                gateway.close()
                decode_confined(Order(*PACKED_ORDER.unpack(order)), *descriptors)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
