"""The console in Chromium, and what it costs the server. `console.py WFCOMMONS FOLDER`."""

import asyncio
import shutil
import statistics
import sys
import tempfile
import time

from playwright.async_api import async_playwright

from resilience import task_graph
from server import TOKEN, WAIT, WINDOW, in_lanes, row, serving

OPEN_S = 20


def tasks_document(parents):
    """Its first tasks fail, so that there is a diagnosis to show."""
    tasks = "".join(
        f'<invoke activityID="{name}" service="s" operation="task" timeout="100ms"'
        + f' after="{" ".join(before)}"' * bool(before)
        + "/>"
        for name, before in parents.items()
    )
    return f'<dscl name="tasks"><composition><parallel>{tasks}</parallel></composition></dscl>'


async def share_of_a_core(process):
    began = sum(process.cpu_times()[:2])
    await asyncio.sleep(OPEN_S)
    return (sum(process.cpu_times()[:2]) - began) / OPEN_S


async def measure(client, browser, path, shown):
    times = []
    for turn in range(3):
        page = await browser.new_page()  # Its cache is empty.
        await page.add_init_script(f"localStorage.setItem('headrace token', {TOKEN!r})")
        began = time.perf_counter()
        await page.goto(f"{client.url}/#/{path}", wait_until="commit")
        await page.wait_for_function("(shown) => document.querySelector(shown)", arg=shown)
        times.append(time.perf_counter() - began)
        if turn == 2:
            await asyncio.sleep(1)
            cost = await share_of_a_core(client.process)
        await page.close()
    return f"{statistics.median(times):.2f} | {cost:.1%}"


async def main(data):
    async with serving(data) as client, async_playwright() as playwright:
        await in_lanes(100, iter(range(100_000)), lambda _: client.submit(WAIT))
        live = await client.submit(WINDOW)
        large = await client.submit(tasks_document(task_graph(sys.argv[1])))
        await asyncio.sleep(5)
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        print(
            "\n| With 100,000 runs | First view, s | The server's share of a core |\n| --- | --- | --- |"
        )
        row("No console", f"| {await share_of_a_core(client.process):.1%}")
        for name, path, shown in (
            ("Overview", "", ".tiles"),
            ("Runs", "runs", "tbody tr"),
            ("The failed among them", "runs?state=failed", "tbody tr"),
            ("A pipeline's run", f"runs/{live['id']}", ".graph svg"),
            ("A failed run of 902 tasks", f"runs/{large['id']}", ".cells a"),
        ):
            row(name, await measure(client, browser, path, shown))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
