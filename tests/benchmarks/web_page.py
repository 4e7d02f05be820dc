"""The chat page during an answer of 20,000 tokens: `python -m tests.benchmarks.web_page`.

The tokens come at about 2,000 a second, in each of five shapes. A frame's cost is the CPU time of
the page's main thread, with style, layout and paint, so other processes do not count.
"""

import json
import statistics
import tempfile
from pathlib import Path

from tests.web.browser import open_chat
from tests.web.support import Trips, chromium

SHAPES = ["prose", "paragraph", "code", "list", "table"]


def task_costs(trace):
    """The milliseconds of each task of the busiest page's main thread."""
    events = json.loads(trace)["traceEvents"]
    mains = {(it["pid"], it["tid"]) for it in events if it["args"].get("name") == "CrRendererMain"}
    tasks = [it for it in events if it["name"] == "RunTask" and "tdur" in it]
    return max(
        ([it["tdur"] / 1000 for it in tasks if (it["pid"], it["tid"]) == main] for main in mains),
        key=sum,
    )


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Trips(Path(folder)).serve() as (_, url),
        chromium() as browser,
        open_chat(browser, url) as chat,
    ):
        for shape in SHAPES:
            chat.start_over(url)
            browser.start_tracing(
                page=chat.page, categories=["disabled-by-default-devtools.timeline"]
            )
            chat.say(f"long {shape}")
            is_done = "() => document.querySelector('.turn[data-state=committed] .text')"
            while not chat.page.evaluate(f"() => Boolean(({is_done})())"):
                chat.page.wait_for_timeout(500)
            costs = task_costs(browser.stop_tracing())
            frames = [it for it in costs if it > 1]
            print(
                f"{shape:10} median task over 1 ms: {statistics.median(frames):4.1f} ms, longest "
                f"{max(costs):3.0f} ms, {sum(it > 50 for it in costs)} over 50 ms, "
                f"{sum(costs) / 1000:.1f} s in all"
            )


if __name__ == "__main__":
    main()
