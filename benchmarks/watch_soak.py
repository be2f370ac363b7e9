"""Measures whether the memory and lag of `edgereid watch` stay level on two RTSP streams, with MQTT.

Usage: python benchmarks/watch_soak.py MODEL DETECTOR VIDEO VIDEO DIRECTORY [--minutes 60] [--fps 2]

It needs mediamtx, mosquitto, ffmpeg and the test extra, and starts the servers on loopback. Each video is scaled to a
width of 384 and streamed in a loop. The gallery and the logs are written to DIRECTORY, which must not exist.
"""

import argparse
import json
import re
import runpy
import statistics
import subprocess
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import psutil

from edgereid_runtime.system.termination import unwind_on_termination

SUPPORT = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "support" / "stream_servers.py"))
PERIOD_COUNT = 6
STATUS_PATTERN = re.compile(r"connected, ([\d.]+) fps, (\d+) dropped, lag ([\d.]+) s \(max ([\d.]+) s\)")


def measure_period(watch: Any, seconds: float) -> str:
    """Waits for `seconds`, and returns a table row for that period."""
    parent = psutil.Process(watch.process.pid)

    def get_cpu_seconds() -> float:
        return float(sum(sum(process.cpu_times()[:4]) for process in [parent, *parent.children()]))

    log_offset, start_cpu_seconds = len(watch.read_log()), get_cpu_seconds()
    time.sleep(seconds)
    log = watch.read_log()[log_offset:]
    rates, dropped_counts, lags, max_lags = (
        list(map(float, column)) for column in zip(*STATUS_PATTERN.findall(log), strict=True)
    )
    cells = [
        f"{parent.memory_info().rss / 1e6:.1f}",
        f"{sum(child.memory_info().rss for child in parent.children()) / 1e6:.1f}",
        f"{parent.num_fds()}, {parent.num_threads()}",
        f"{statistics.mean(rates):.2f}",
        f"{sum(dropped_counts):.0f}",
        f"{statistics.mean(lags):.2f}, {max(max_lags):.2f}",
        str(log.count("disconnected.")),
        f"{(get_cpu_seconds() - start_cpu_seconds) / seconds:.0%}",
        f"{psutil.getloadavg()[1]:.1f}",
    ]
    return " | ".join(cells)


def run_soak(model: Path, detector: Path, videos: list[Path], directory: Path, minutes: float, fps: float) -> None:
    (directory := directory.absolute()).mkdir(parents=True)
    with unwind_on_termination(), ExitStack() as stack:
        server = stack.enter_context(closing(SUPPORT["RtspServer"](directory)))
        broker = stack.enter_context(closing(SUPPORT["MqttBroker"](directory)))
        subscriber = stack.enter_context(closing(SUPPORT["MqttSubscriber"](broker)))
        lines = [f"model = '{model.absolute()}'", f"detector = '{detector.absolute()}'", "gallery = 'people.db'"]
        lines += [f"fps = {fps}", "threads = 1", "log_interval = 10"]
        lines.append(f"mqtt.url = 'mqtt://{SUPPORT['LOGIN']}@127.0.0.1:{broker.port}'")
        for name, video in zip(("door", "hall"), videos, strict=True):
            encoding = ["-vf", f"fps={fps},scale=384:-2", "-an", "-c:v", "libx264", "-bf", "0", "-g", "10"]
            subprocess.run(["ffmpeg", "-v", "error", "-i", video, *encoding, directory / f"{name}.mp4"], check=True)
            server.publish_video(name, directory / f"{name}.mp4")
            lines.append(f"cameras.{name}.url = '{server.get_url(name)}'")
        (directory / "site.toml").write_text("\n".join(lines))
        watch = stack.enter_context(closing(SUPPORT["WatchProcess"](directory / "site.toml")))
        for name in ("door", "hall"):
            watch.wait_for_log(f"Camera {name}: connected")
        print("minute | RSS, MB | decoders' RSS, MB | files, threads | fps | dropped | mean, max lag, s", end="")
        print(" | disconnections | CPU | load average")
        for period in range(1, PERIOD_COUNT + 1):
            row = measure_period(watch, 60 * minutes / PERIOD_COUNT)
            print(f"{period * minutes / PERIOD_COUNT:g} | {row}", flush=True)
        watch.process.terminate()
        print(f"Exit status: {watch.process.wait()}")
        time.sleep(2)  # for the subscriber
        events, payloads = watch.read_event_lines(), subscriber.get_payloads("edgereid/events")
        kinds = [json.loads(event)["kind"] for event in events]
        print(f"Events: { {kind: kinds.count(kind) for kind in sorted(set(kinds))} }")
        print(f"MQTT delivered the same events: {payloads == events}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("detector", type=Path)
    parser.add_argument("videos", type=Path, nargs=2)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--fps", type=float, default=2)
    run_soak(**vars(parser.parse_args()))
