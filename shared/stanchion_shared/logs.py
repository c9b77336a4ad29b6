"""Log output."""

import logging


def configure_logging(level: str, process_name: str) -> None:
    logging.basicConfig(
        level=logging.WARNING,
        format=f"%(asctime)s %(levelname)-7s {process_name}: %(message)s",
        datefmt="%H:%M:%S",
        force=True,
    )
    # Libraries stay at warnings: their debug lines can quote requests and credentials.
    for suffix in ("", "_shared", "_gateway", "_scheduler", "_worker", "_grammar"):
        logging.getLogger(f"stanchion{suffix}").setLevel(level.upper())
