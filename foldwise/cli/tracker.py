"""Run a tracker, through which `tune` finds servers to measure on."""

import signal
from argparse import ArgumentParser, Namespace

from foldwise.schedules.tuning.remote import LOOPBACK, TRACKER_PORT, Address, run_tracker


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default=LOOPBACK, help=f"the address to listen on. Default: {LOOPBACK}")
    parser.add_argument("--port", type=int, default=TRACKER_PORT, help=f"default: {TRACKER_PORT}")


def main(options: Namespace) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # TVM's thread would outlive a KeyboardInterrupt
    run_tracker(Address(options.host, options.port), lambda address: print(f"tracker on {address}", flush=True))
