"""Time 1,000 judgements against a stand-in server that takes 100 ms for each, 64 at once, and then a rerun.

python benchmarks/judge_speed.py
"""

import asyncio
import json
import multiprocessing
import re
import socket
import tempfile
import time

import rewardkit as rk

JUDGEMENTS = 1000
CONCURRENCY = 64
LATENCY = 0.1
RUNS = 5
BODY = json.dumps({"choices": [{"message": {"content": "Sound. [[4]]"}, "finish_reason": "stop"}]})
ANSWER = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY}".encode()


def serve(listener, calls):
    async def converse(reader, writer):
        while await reader.read(1):
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            calls.value += 1
            await asyncio.sleep(LATENCY)
            writer.write(ANSWER)

    async def listen():
        await (await asyncio.start_server(converse, sock=listener, backlog=256)).serve_forever()

    asyncio.run(listen())


def main():
    listener = socket.create_server(("127.0.0.1", 0))
    calls = multiprocessing.Value("i")
    multiprocessing.Process(target=serve, args=(listener, calls), daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    ideal = JUDGEMENTS * LATENCY / CONCURRENCY
    samples = [rk.Sample(f"Question {n}? " * 20, f"Answer {n}. " * 100) for n in range(JUDGEMENTS)]
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as cache:
            for run in ("first run", "rerun"):
                judge = rk.load({"type": "judge", "model": "m", "base_url": url}, concurrency=CONCURRENCY, cache=cache)
                calls.value = 0
                start = time.perf_counter()
                cpu_start = time.process_time()
                assert {score.value for score in judge.score(samples)} == {4}
                seconds = time.perf_counter() - start
                cpu = (time.process_time() - cpu_start) / JUDGEMENTS
                ratio = f"{seconds / ideal:.2f} times the ideal"
                print(f"{run}: {seconds:.2f} s, {ratio}, {calls.value} calls, {cpu * 1000:.2f} ms of CPU a judgement")


if __name__ == "__main__":
    main()
