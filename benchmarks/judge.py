"""python -m benchmarks.judge: how long 512 responses wait for a judge that takes a second a call."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil

from pepo_rl.config.reward import RewardConfig
from pepo_rl.records import Problem, Prompt, Response
from pepo_rl.rewards.pool import RewardPool


async def judge(response: str, problem: Problem, port: int) -> float:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET / HTTP/1.0\r\n\r\n")
    reply = await reader.read()
    writer.close()
    return float(reply.split()[-1])


class Judge(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        time.sleep(1)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n1")


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def main() -> None:
    prompt = Prompt(Problem("p", [], None), np.zeros(0, np.int32), 0, "judged")
    with Server(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with RewardPool(
            RewardConfig("custom", f"{__file__}:judge", args={"port": server.server_port})
        ) as pool:
            began = time.perf_counter()
            groups = [pool.grade(prompt, 8 * [Response("text")]) for _ in range(64)]
            graded = sum(verdict.score for group in groups for verdict in group.result())
            seconds = time.perf_counter() - began
            sizes = [worker.memory_info().rss >> 20 for worker in psutil.Process().children()]
        server.shutdown()
    print(json.dumps({"graded": graded, "seconds": seconds, "workers_mib": sizes}))


if __name__ == "__main__":
    main()
