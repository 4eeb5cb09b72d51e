"""`rewardkit serve` under load: 64 clients with one sample each, and then ten times what it can serve.

python benchmarks/serving.py SPEC PAIRS

Clients and server share the machine. Run nothing else meanwhile. Memory is read from /proc, so this needs Linux.
"""

import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

import numpy as np

import rewardkit as rk
from rewardkit.preference.reader import Reader
from rewardkit.preference.settings import DataSettings

CLIENTS = 64
SAMPLES = 512
ROUNDS = 3
QUEUE = 256
SECONDS_OF_OVERLOAD = 30


class Clients:
    """Bare sockets, so that they take little of the machine."""

    def __init__(self, port, samples, expected):
        self.port = port
        self.expected = expected
        self.idle = []
        self.bodies = [
            json.dumps({"samples": [{"prompt": sample.prompt, "response": sample.response}]}) for sample in samples
        ]
        self.outcomes = Counter()
        self.seconds = {200: [], 429: []}

    async def ask(self, n):
        start = time.perf_counter()
        body = self.bodies[n]
        while self.idle and self.idle[-1][0].at_eof():
            self.idle.pop()[1].close()
        reader, writer = self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        answer = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        self.idle.append((reader, writer))
        self.seconds[status := int(head.split()[1])].append(time.perf_counter() - start)
        is_right = status == 200 and abs(json.loads(answer)["scores"][0]["value"] - self.expected[n]) < 1e-4
        self.outcomes["refused" if status == 429 else "right" if is_right else "WRONG"] += 1

    async def in_turn(self):
        indices = iter(range(len(self.bodies)))

        async def client():
            for n in indices:
                await self.ask(n)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def at_a_rate(self, rate, pid):
        """Requests go out on time, answered or not. Returns the server's megabytes in each second."""
        start = time.perf_counter()
        indices = cycle(range(len(self.bodies)))
        megabytes = []
        async with asyncio.TaskGroup() as requests:
            for n in range(int(rate * SECONDS_OF_OVERLOAD)):
                await asyncio.sleep(max(0, start + n / rate - time.perf_counter()))
                requests.create_task(self.ask(next(indices)))
                if n / rate >= len(megabytes):
                    status = Path(f"/proc/{pid}/status").read_text()
                    megabytes.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) // 1024)
        return megabytes

    def report(self):
        for status, seconds in self.seconds.items():
            if seconds:
                print(
                    f"  {status}: median {np.median(seconds):.3f} s, 99th percentile {np.quantile(seconds, 0.99):.3f} s"
                )
        print(f"  {dict(self.outcomes)}")
        self.outcomes = Counter()
        self.seconds = {200: [], 429: []}


async def measure(reward, samples, port, pid):
    clients = Clients(port, samples, [score.value for score in reward.score(samples)])
    rates = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        reward.score(samples)
        middle = time.perf_counter()
        await asyncio.sleep(0.1)  # idle connections that the server has closed are seen to be so
        await clients.in_turn()
        rates.append([len(samples) / (middle - start), len(samples) / (time.perf_counter() - middle - 0.1)])
    fractions = ", ".join(f"{served / library:.0%}" for library, served in rates)
    library, served = np.median(rates, 0)
    print(f"library {library:.1f} samples a second; {CLIENTS} clients {served:.1f} ({fractions})")
    clients.report()
    megabytes = await clients.at_a_rate(10 * served, pid)
    print(f"{10 * served:.0f} requests a second; the server's highest MB in each 5 s:", end=" ")
    print([max(megabytes[n : n + 5]) for n in range(0, len(megabytes), 5)])
    clients.report()


def main(spec, data):
    rows = Reader(DataSettings(data=data)).rows(data)
    distinct = {str([sample.prompt, sample.response]): sample for row in rows for sample in row.samples()}
    samples = random.Random(0).sample(list(distinct.values()), min(SAMPLES, len(distinct)))
    command = [sys.executable, "-m", "rewardkit", "serve", f"--reward={spec}", "--port=0", f"--max-queue={QUEUE}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(line.rpartition(":")[2]) for line in server.stderr if line.startswith("serving"))
            asyncio.run(measure(rk.load(spec), samples, port, server.pid))
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
