"""A mesh with two replicas of everything, and seeded faults to put it through."""

import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import openai

from chaos_requests import differences, send
from harness import until

FAULTS = {
    "kill a worker": 40, "freeze a worker": 15, "drain a worker": 5, "kill a gateway": 5, "freeze a gateway": 5,
    "restart the broker": 10, "freeze the broker": 5, "disconnect": 15,
}  # fmt: skip


class Left(Exception):
    """The client hangs up."""


class Chaos:
    def __init__(self, cluster, services):
        """`services` are pairs of a target and the stages of one of its processes, or None for all."""
        self.cluster, self.broker = cluster, cluster.broker()
        self.gateways, self.deaths = [cluster.gateway(), cluster.gateway()], [0, 0]
        self.workers = {self._start(service): service for service in services * 2}
        self._locks, self._leavers = defaultdict(threading.Lock), threading.Semaphore(0)
        self.refusals = 0
        self.settle()

    def _start(self, service):
        return self.cluster.forked(service[0], stages=service[1])

    def settle(self):
        assert all(worker.poll() is None for worker in self.workers), "a worker has died by itself"
        pids = {worker.pid for worker in self.workers}
        until(lambda: all({one["pid"] for one in gateway.workers()} == pids for gateway in self.gateways), 300)
        until(self.gateways[0].idle)

    def replace(self, worker, how=signal.SIGKILL):
        service = self.workers.pop(worker)
        worker.send_signal(how)
        worker.wait(120)
        self.workers[self._start(service)] = service

    def _victim(self, rng):
        active = []
        with suppress(OSError):
            active = [one["pid"] for one in self.gateways[rng.randrange(2)].workers() if one["active"]]
        workers = list(self.workers)
        return rng.choice([worker for worker in workers if worker.pid in active] or workers)

    def strike(self, fault, rng):
        """Faults overlap, except on one process."""
        if fault == "disconnect":
            return self._leavers.release(3)
        side, worker = rng.randrange(2), self._victim(rng) if "worker" in fault else None
        with self._locks[worker or (side if "gateway" in fault else "broker")]:
            if worker and worker not in self.workers:
                return self.strike(fault, rng)
            process = worker or (self.gateways[side].process if "gateway" in fault else self.broker)
            if fault.startswith("freeze"):
                process.send_signal(signal.SIGSTOP)
                time.sleep(rng.uniform(0.5, 5))
                process.send_signal(signal.SIGCONT)
            elif worker:
                self.replace(worker, signal.SIGTERM if "drain" in fault else signal.SIGKILL)
            elif "gateway" in fault:
                self.deaths[side] += 1  # odd while it is down
                process.kill()
                process.wait()
                self.gateways[side] = self.cluster.gateway(port=self.gateways[side].port)
                self.deaths[side] += 1
            else:
                process.kill()
                process.wait()
                time.sleep(rng.uniform(0, 2))
                self.broker = self.cluster.broker()
        return None

    def _request(self, kind, seed, side, expected):
        def tick():
            if self._leavers.acquire(blocking=False):
                raise Left

        side = 1 - side if self.deaths[side] % 2 else side
        deaths = self.deaths[side]
        try:
            wrong = differences(send(kind, seed, self.gateways[side].client, tick), expected)
        except Left:
            return "left"
        except openai.RateLimitError as error:
            self.refusals += 1
            time.sleep(int(error.response.headers["retry-after"]))
            return self._request(kind, seed, side, expected)
        except (openai.APIConnectionError, httpx2.TransportError) as error:
            broken = deaths % 2 or self.deaths[side] != deaths
            return "lost its gateway" if broken else f"FAILED {kind}/{seed}: {error!r}"
        except (openai.APIError, AssertionError) as error:
            return f"FAILED {kind}/{seed}: {error!r}"
        return f"WRONG {kind}/{seed}: {wrong}" if wrong else "equal"

    def run(self, kinds, requests, faults, distinct, seed):
        """Returns how the requests ended, and which faults were dealt."""
        rng = random.Random(seed)
        cases = [(kinds[i % len(kinds)], rng.randrange(10**6)) for i in range(distinct)]
        expected = {case: send(*case, self.gateways[0].client) for case in cases}
        dealt = [*FAULTS, *rng.choices(list(FAULTS), list(FAULTS.values()), k=faults)][:faults]
        rng.shuffle(dealt)
        due = {(i * 2 + 1) * requests // (faults * 2): fault for i, fault in enumerate(dealt)}
        with ThreadPoolExecutor(8) as clients, ThreadPoolExecutor(faults or 1) as saboteurs:
            strikes = []

            def turn(number, case):
                if number in due:
                    strikes.append(saboteurs.submit(self.strike, due[number], random.Random(f"{seed}/{number}")))
                return self._request(*case, number % 2, expected[case])

            outcomes = Counter(clients.map(turn, range(requests), rng.choices(cases, k=requests)))
        for strike in strikes:
            strike.result()
        return outcomes, Counter(dealt)
