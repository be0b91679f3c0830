"""Write the tables in the docs, and the chart, from the stored results."""

import functools
import itertools
import json
import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tricaffe.ops import tuning
from tricaffe.ops.launch import Machine

from . import fingerprint, store
from .cases import LOSS_OPTIONS
from .memory import SAMPLE_RATES
from .store import ROOT, Clock, Row, table

GPU_PAGES = ("README.md", "docs/performance.md")
PAGES = (*GPU_PAGES, "docs/performance_cpu.md", "docs/kernels.md", "docs/margin.md")
PEERS = {  # with their names in a sentence
    "compiled where": "torch.compile",
    "compiled": "torch.compile",
    "auto-chunked": "torch.compile's auto-chunker",
    "linear_cross_entropy": "PyTorch's linear_cross_entropy",
    "eager": "eager PyTorch",
    "torchvision": "torchvision",
    "grid_sample": "grid_sample",
    "fill": "filling the result",
    "chunked": "chunked matmul and topk",
    "fused": "PyTorch's fused optimiser",
    "by rows": "matmul and topk",
}
HEADLINES = {
    "roi_align P2 1024x7x7 NCHW float32": "RoIAlign, float32 NCHW",
    "roi_align P2 1024x7x7 NHWC bf16": "RoIAlign, bf16 channels-last",
    "roi_align P2 1024x7x7 NCHW deterministic float32": "RoIAlign, deterministic",
    "roi_align C4 1024x14x14 NCHW float32": "RoIAlign, adaptive",
    "margin_cross_entropy 128x360232 bf16": "ArcFace loss, 128 × 360,232",
    "margin_cross_entropy 1024x360232 bf16": "ArcFace loss, 1,024 × 360,232",
    "margin_cross_entropy 4096x360232 bf16": "ArcFace loss, 4,096 × 360,232",
    "margin_cross_entropy 1024x360232 float32-weight bf16": "ArcFace loss, 1,024, autocast",
}


class Results:
    """One device's stored run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.head, self.rows = store.load(path)

    @functools.cached_property
    def current(self) -> set[store.Key]:
        return fingerprint.current(self.path)

    def verdict(self, *rows: Row) -> str:
        return "current" if all(store.key(row) in self.current for row in rows) else "earlier"

    def judged(self, head: list[str], body: list[list[str]], sources: Sequence[Sequence[Row]]) -> str:
        """A table. On a GPU, each line also says whether the rows that it is made from are of the current kernels."""
        if self.head["device"] != "cuda":
            return table(head, body)
        lines = [[*line, self.verdict(*rows)] for line, rows in zip(body, sources, strict=True)]
        peers = (self.beside(row, by) or {} for rows in sources for row in rows for by in PEERS)
        notes = dict.fromkeys(f"† {peer['note']}" for peer in peers if "note" in peer)
        return "\n\n".join([table([*head, "Kernels"], lines), *(textwrap.fill(note, 120) for note in notes)])

    def status(self) -> str:
        total = sum(row["by"] in store.OURS for row in self.rows.values())
        if not self.current:
            return f"**None of our {total} GPU timings is of the current kernels: all are of an earlier revision.**"
        if len(self.current) < total:
            return f"**Only {len(self.current)} of our {total} GPU timings are of the current kernels.**"
        return f"All {total} of our GPU timings are of the current kernels."

    def summary(self) -> str:
        """The README's figures."""
        sentences = [f"{self.status()} On an {self.head['hardware']}:"]
        for subject, case, size in (
            ("RoIAlign", "roi_align P2 1024x7x7 NCHW float32", "float32, 1,024 boxes on a 2×256×200×336 map"),
            ("The ArcFace loss", "margin_cross_entropy 1024x360232 bf16", "bf16, 1,024 × 360,232 logits"),
        ):
            row = self.rows.get((case, "both", "tricaffe"))
            if row and store.clock(row) and (peer := self.best_peer(row)):
                ours, theirs = ([_short(_ms(x)), _short(_ms(x, "wall"))] for x in (row, peer))
                sentences.append(
                    f"- {subject} takes {ours[0]} ms on the device, forward and backward, and {ours[1]} ms on the "
                    f"wall, with Python. The fastest peer that was timed, {PEERS[peer['by']]}, takes {theirs[0]} and "
                    f"{theirs[1]} ms ({size}; {self.verdict(row)} kernels)."
                )
        opening, *figures = (textwrap.fill(text, 120, subsequent_indent="  ") for text in sentences)
        return "\n".join([opening, "", *figures]) if figures else self.status()

    def cpu_summary(self) -> str:
        """The README's sentence on the CPU."""
        repeats = [Results(path) for path in sorted((store.RESULTS / "repeats").glob("pyramid-cpu-*.jsonl"))]
        return textwrap.fill(
            f"On a [CPU](docs/performance_cpu.md) ({self.head['hardware']}), RoIAlign is "
            f"{_gains('^roi_align P3[^ ]* 1024x', [self])} times as fast as torchvision on one map, and "
            f"{_gains(' FPN ', repeats)} times on a feature pyramid, or {_gains(' FPN-spread ', repeats)} with boxes "
            f"all over the images (1,024 boxes, forward and backward; the pyramid in {len(repeats)} runs).",
            120,
        )

    def ours(self, pattern: str, by: str = "tricaffe") -> list[Row]:
        """Those that have a time."""
        return [x for x in self.rows.values() if x["by"] == by and re.search(pattern, x["case"]) and store.clock(x)]

    def beside(self, row: Row, by: str) -> Row | None:
        return self.rows.get((row["case"], row["pass"], by))

    def best_peer(self, row: Row) -> Row | None:
        timed = [peer for by in PEERS if (peer := self.beside(row, by)) and store.clock(peer)]
        return min(timed, key=_ms, default=None)

    def versus(self, row: Row, by: str, clock: Clock | None = None, ratio: bool = True) -> str:
        """A peer's time, and how many times ours that is."""
        peer = self.beside(row, by)
        if peer is None or peer.get("out_of_memory"):
            return "out of memory" if peer else ""
        gain = f" ({_ms(peer, clock) / _ms(row, clock):.2f}×)"
        return _short(_ms(peer, clock)) + gain * ratio + " †" * ("note" in peer)

    def peer_times(self, row: Row, peers: Sequence[str]) -> list[str]:
        """Only the fastest gets a ratio."""
        best = self.best_peer(row)
        return [self.versus(row, by, ratio=best is not None and best["by"] == by) for by in peers]

    def environment(self) -> str:
        versions = ", ".join(" ".join(item) for item in self.head["versions"].items())
        commits = ", ".join(dict.fromkeys(row["commit"] for row in self.rows.values()))
        return f"{self.head['hardware']}; {versions}; tricaffe's commit: {commits}."

    def times(self, pattern: str, memory: bool = False) -> str:
        rows = self.ours(pattern)
        peers = [by for by in PEERS if any(self.beside(row, by) for row in rows)]
        head = ["Case", "Pass", "Ours, ms", "Of ceiling", *(f"{by}, ms" for by in peers)]
        body = [
            [x["case"], x["pass"], _short(_ms(x)), f"{x['of_ceiling']:.0%}", *self.peer_times(x, peers)] for x in rows
        ]
        if memory:
            head += ["Our working MB", "Fastest peer's working MB"]
            body = [[*line, _working(row), _working(self.best_peer(row))] for line, row in zip(body, rows, strict=True)]
        return self.judged(head, body, [[row] for row in rows])

    def in_brief(self, pattern: str) -> str:
        """A line for each case, with our time in each pass and the gain over the fastest peer."""
        rows = self.ours(pattern)
        passes, lines = list(dict.fromkeys(row["pass"] for row in rows)), dict[str, dict[str, str]]()
        for row in rows:
            if peer := self.best_peer(row):
                line = lines.setdefault(row["case"], {})
                line |= {row["pass"]: f"{_short(_ms(row))} ({_ms(peer) / _ms(row):.2g}×)", "peer": peer["by"]}
        body = [[case, *(line.get(name, "") for name in (*passes, "peer"))] for case, line in lines.items()]
        return table(["Case", *map(str.capitalize, passes), f"Fastest peer, {passes[-1]}"], body)

    def option_costs(self) -> str:
        """The time that each of the loss's options adds to the plain loss of the same size and type."""
        option = f" ({'|'.join(LOSS_OPTIONS)})(?= )"
        body, sources = [], []
        for row in self.ours("^margin_cross.*" + option):
            plain = self.rows.get((re.sub(option, "", row["case"]), row["pass"], row["by"]))
            if plain and store.clock(plain):
                body.append([row["case"], _short(_ms(plain)), _short(_ms(row)), f"{_ms(row) / _ms(plain) - 1:+.0%}"])
                sources.append([row, plain])
        costs = self.judged(["Case", "Plain loss, ms", "With the option, ms", "Cost"], body, sources)
        return _section("What each option adds to our plain loss:", costs)

    def wall(self, pattern: str) -> str:
        names: dict[Clock, str] = {"wall": "as called", "wall_one_thread": "on one thread"}
        timed = [(x, clock) for x in self.ours(pattern) for clock in names if x["pass"] == "both" and clock in x]
        body = [[x["case"], names[c], _short(_ms(x, c)), self.versus(x, "torchvision", c)] for x, c in timed]
        return self.judged(["Case", "Backward", "Ours, ms", "torchvision, ms"], body, [[x] for x, _ in timed])

    def in_jax(self) -> str:
        rows = self.ours("", "tricaffe.jax")
        head = ["Case", "Pass", "Ours in JAX, ms", "Ours in PyTorch, ms", "jax.numpy, ms"]
        body = [
            [x["case"], x["pass"], _short(_ms(x)), *(self.versus(x, by) for by in ("tricaffe", "jax.numpy"))]
            for x in rows
        ]
        return self.judged(head, body, [[x, self.beside(x, "tricaffe") or x] for x in rows])

    def crossover(self) -> str:
        """Eager PyTorch's time over ours by size, in a loop, and the size from which we are always ahead."""
        ratios: dict[tuple[str, str], dict[str, float]] = {}
        rows = [row for row in self.ours(r"^(power 2|tile|bucket|angular).*B float32") if "looped" in row]
        for row in sorted(rows, key=lambda row: _bytes(row["case"].split()[-2])):
            if peer := self.beside(row, "eager"):
                by_size = ratios.setdefault((row["op"], row["pass"]), {})
                by_size[row["case"].split()[-2]] = _ms(peer, "looped") / _ms(row, "looped")
        sizes = sorted({size for by_size in ratios.values() for size in by_size}, key=_bytes)
        body = [
            [*key, *(f"{by_size[size]:.2f}×" if size in by_size else "" for size in sizes), ahead_from(by_size)]
            for key, by_size in ratios.items()
        ]
        sources = [[row for row in rows if (row["op"], row["pass"]) == key] for key in ratios]
        return self.judged(["Op", "Pass", *sizes, "Ahead from"], body, sources)

    def headlines(self) -> list[tuple[str, Row, Row]]:
        found = [(label, self.rows.get((case, "both", "tricaffe"))) for case, label in HEADLINES.items()]
        return [
            (label, row, peer) for label, row in found if row and store.clock(row) and (peer := self.best_peer(row))
        ]


def _gains(pattern: str, runs: Sequence[Results]) -> str:
    """The range of torchvision's time over ours, forward and backward."""
    ratios = sorted(
        _ms(run.rows[row["case"], "both", "torchvision"]) / _ms(row)
        for run in runs
        for row in run.ours(pattern)
        if row["pass"] == "both"
    )
    return " to ".join(dict.fromkeys(f"{x:.0f}" if x >= 10 else f"{x:.1f}" for x in (ratios[0], ratios[-1])))


def ahead_from(ratios: dict[str, float]) -> str:
    """The first size after the last one at which we are not ahead."""
    ahead = list(itertools.takewhile(lambda size: ratios[size] > 1, reversed(ratios)))
    return ahead[-1] if ahead else "never"


def _bytes(size: str) -> int:
    return int(size[:-2]) * (2**20 if size.endswith("MB") else 2**10)


def _ms(row: Row, clock: Clock | None = None) -> float:
    time = row[clock] if clock else store.clock(row)
    assert time is not None
    return time["ms"]


def _short(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{float(f'{value:.3g}'):,g}"


def _working(row: Row | None) -> str:
    """The peak less what the pass returns, in MB."""
    if not row or (peak := row.get("peak_bytes")) is None:
        return ""
    returned = row["output_bytes"] + (0 if row["pass"] == "forward" else row["gradient_bytes"])
    return f"{max(peak - returned, 0) / 1e6:,.0f}"


def _section(opening: str, content: str) -> str:
    return f"{opening}\n\n{content}" if content else ""


def _report(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (store.RESULTS / "reports" / f"{name}.jsonl").read_text().splitlines()]


def _step_size(row: dict[str, Any]) -> str:
    return f"a batch of {row['batch']:,} and {row['classes']:,} classes of {row['depth']} dimensions"


def _step_table() -> str:
    rows = _report("memory-cpu")
    body = [[x["head"], f"{x['sample rate']:g}", x["optimiser"], f"{x['weights']:.2f}", f"{x['ms']:,}"] for x in rows]
    opening = f"{rows[0]['hardware']}; torch {rows[0]['torch']}; {_step_size(rows[0])}."
    return _section(opening, table(["Head", "Sample rate", "Optimiser", "Peak ÷ float32 weight", "Step, ms"], body))


def _step_summary() -> str:
    rows, rate = _report("memory-cpu"), SAMPLE_RATES[0]
    fit = {
        (x["head"], x["sample rate"]): f"{80e9 / (x['weights'] * 4 * x['depth']) / 1e6:.1f}"
        for x in rows
        if x["optimiser"] == "SGD"
    }
    return textwrap.fill(
        f"Worked out from these peaks with SGD, and not tried on a GPU, 80 GB holds {fit['tricaffe, sparse', rate]} "
        f"million classes with a sparse gradient at rate {rate:g}, against {fit['Partial FC', rate]} and "
        f"{fit['first Partial FC', rate]} million for the two Partial FCs. In bf16 it holds "
        f"{fit['tricaffe, sparse, bf16', rate]} million. Without sampling, in float32, it holds "
        f"{fit['tricaffe', 1]} million, against {fit['Partial FC', 1]} million.",
        120,
        break_on_hyphens=False,
    )


def _swap_times(name: str) -> dict[tuple[str, str], float]:
    return {(x["work"], x["swaps"]): x["ms"] for x in _report(name)}


def _swap_table(name: str) -> str:
    times, first = _swap_times(name), _report(name)[0]
    body = [[work, swaps, _short(ms), f"{times[work, 'none'] / ms:.2f}×"] for (work, swaps), ms in times.items()]
    return _section(f"{first['hardware']}; torch {first['torch']}.", table(["Work", "Swaps", "ms", "Speed"], body))


def _detector_summary() -> str:
    """The README's figures for a whole model."""
    step, frame = (
        [ms / 1e3 for (work, _), ms in _swap_times(name).items() if "Mask R-CNN" in work]
        for name in ("detector-cpu", "serving-cpu")
    )
    return (
        f"A whole [Mask R-CNN](docs/performance_cpu.md#a-whole-detector) there takes {step[0]:.1f} s for a training "
        f"step, and {step[-1]:.1f} s with tricaffe.\nFor a 1080p frame with 100 detections, it takes {frame[0]:.1f} s, "
        f"and {frame[-1]:.1f} s with tricaffe."
    )


def _scratch() -> str:
    most = tuning.settings(Machine(), "loss")["scratch_bytes"] / 2**20
    return (
        f"Chunks are sized so that the two together fit in {most:g} MiB, which is `scratch_bytes` in `ops/tuning.json`."
    )


def _listing(name: str) -> str:
    rows = [{key: value for key, value in row.items() if key != "commit"} for row in _report(name)]
    return table([column.replace("_", " ") for column in rows[0]], [list(row.values()) for row in rows])


def _kernel_table() -> str:
    """Each kernel's worst figures over its compiled variants."""
    variants: dict[str, list[dict[str, Any]]] = {}
    for row in _report("kernels"):
        variants.setdefault(row["kernel"], []).append(row)
    body = [
        [
            name,
            len(rows),
            *(max(x[column] for x in rows) for column in ("registers", "spilled_bytes", "shared_bytes")),
            f"{min(x['occupancy'] for x in rows):.0%}",
            "yes" if all(x["tensor_cores"] for x in rows) else "",
        ]
        for name, rows in variants.items()
    ]
    return table(
        ["Kernel", "Variants", "Registers", "Spilled bytes", "Shared bytes", "Occupancy", "Tensor cores"], body
    )


def _chart(gpu: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    items = gpu.headlines()[::-1]
    figure = Figure(figsize=(8, 1.2 + 0.6 * len(items)), layout="constrained")
    axes = figure.subplots()
    clocks: list[tuple[Clock, str, float, str]] = [
        ("device", "on the device", 0.2, "#2a6f97"),
        ("wall", "on the wall, with Python", -0.2, "#e09f3e"),
    ]
    for clock, name, shift, colour in clocks:
        ratios = [_ms(peer, clock) / _ms(row, clock) for _, row, peer in items]
        bars = axes.barh([place + shift for place in range(len(items))], ratios, 0.4, color=colour, label=name)
        notes = [f"{r:.1f}× {PEERS[peer['by']]}" for r, (_, _, peer) in zip(ratios, items, strict=True)]
        axes.bar_label(bars, notes, padding=4)
    axes.set_yticks(range(len(items)), [label for label, _, _ in items])
    axes.axvline(1, color="0.3", linewidth=1, linestyle=":")
    axes.set(xlim=(0, 1.3 * axes.get_xlim()[1]), xlabel="speed over the fastest peer that was timed")
    axes.set_title(f"Forward and backward, {gpu.head['hardware']}", fontsize=11)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def _run(folder: Path, device: str) -> Results:
    """Of several, the one with the most rows."""
    runs = [run for run in map(Results, folder.glob("*.jsonl")) if run.head["device"] == device]
    if not runs:
        raise FileNotFoundError(f"{folder} holds no run on {device}")
    return max(runs, key=lambda run: len(run.rows))


def pages(folder: Path = store.RESULTS) -> dict[Path, str]:
    """Each page, with what lies between `<!-- name -->` and `<!-- end -->` made anew. `folder` holds the GPU's run."""
    gpu, cpu = _run(folder, "cuda"), _run(store.RESULTS, "cpu")
    parts: dict[str, Callable[[], str]] = {
        "gpu": gpu.environment,
        "roi": lambda: gpu.times("roi_align"),
        "wall": lambda: gpu.wall("^multiscale"),
        "loss": lambda: gpu.times("^margin_cross", memory=True),
        "options": gpu.option_costs,
        "top_k": lambda: _section("### cosine_top_k", gpu.times("^cosine_top_k", memory=True)),
        "paste": lambda: _section("### Masks and keypoints", gpu.times("^paste_masks|^locate", memory=True)),
        "step": lambda: _section("### tc.optim", gpu.times("^optimizer_step")),
        "streaming": lambda: gpu.times("256MB"),
        "jax": lambda: _section("### JAX", gpu.in_jax()),
        "crossover": lambda: _section("Eager PyTorch's time over ours in a loop of calls, by size:", gpu.crossover()),
        "status": gpu.status,
        "speed": gpu.summary,
        "cpu": cpu.environment,
        "cpu_roi": lambda: cpu.in_brief("roi_align"),
        "cpu_loss": lambda: f"{cpu.in_brief('^margin_cross')}\n\n{cpu.in_brief('^cosine_top_k')}",
        "cpu_speed": lambda: f"{cpu.cpu_summary()}\n{_detector_summary()}",
        "detector_table": lambda: _swap_table("detector-cpu"),
        "serving_table": lambda: _swap_table("serving-cpu"),
        "step_table": _step_table,
        "step_memory": _step_summary,
        "fine_tuning": lambda: _listing("fine-tuning"),
        "cpu_streaming": lambda: cpu.in_brief("64MB"),
        "scratch": _scratch,
        "kernels": _kernel_table,
        "overhead": lambda: _listing("overhead"),
    }
    return {
        path: re.sub(
            r"<!-- (\w+) -->\n.*?<!-- end -->",
            lambda match: f"<!-- {match[1]} -->\n{parts[match[1]]()}\n<!-- end -->",
            path.read_text(),
            flags=re.DOTALL,
        )
        for path in (ROOT / page for page in PAGES)
    }


def publish(folder: Path) -> None:
    """A run that is not among the stored results leaves the manual alone: its pages go beside it."""
    stored = folder.resolve() == store.RESULTS.resolve()
    for path, text in pages(folder).items():
        if stored or path in [ROOT / page for page in GPU_PAGES]:
            (path if stored else folder / path.name).write_text(text)
    _chart(_run(folder, "cuda"), (ROOT / "docs" if stored else folder) / "speed.png")
