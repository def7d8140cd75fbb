"""Hosts in network namespaces of their own, with a delay between any two. It needs root.

Not every kernel has netem, so each host has a TUN device, and one process carries the packets between them.
"""

import fcntl
import multiprocessing
import os
import struct
import subprocess
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from select import select

_SET_INTERFACE, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def address(host):
    return f"10.213.0.{host + 1}"


def _carry(devices, delay):
    in_flight = deque()
    while True:
        wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select(devices, [], [], wait)[0]:
            if (packet := os.read(device, 65536))[0] >> 4 == 4 and 0 < packet[19] <= len(devices):
                in_flight.append((time.monotonic() + delay, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            packet = in_flight.popleft()[1]
            os.write(devices[packet[19] - 1], packet)


@contextmanager
def hosts(count, delay):
    """Yields a command prefix for each. They share no memory either."""
    with ExitStack() as stack:
        names, devices = [f"sm{os.getpid()}h{i}" for i in range(count)], []
        for i, name in enumerate(names):
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
            devices.append(stack.enter_context(open("/dev/net/tun", "r+b", 0)).fileno())
            fcntl.ioctl(devices[-1], _SET_INTERFACE, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
            subprocess.run(["ip", "link", "set", name, "netns", name], check=True)
            setup = f"link set lo up\naddress add {address(i)}/24 dev {name}\nlink set {name} mtu 9000 up"
            subprocess.run(["ip", "-netns", name, "-batch", "-"], input=setup, text=True, check=True)
        (carrier := multiprocessing.get_context("fork").Process(target=_carry, args=(devices, delay))).start()
        stack.callback(carrier.kill)
        yield [["ip", "netns", "exec", name, "unshare", "--ipc"] for name in names]
