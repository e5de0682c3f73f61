"""The GPU tests, then what keeping a model's outputs costs its loop.

It downloads nothing, so the models are randomly initialised. Their outputs are float16, which NumPy has
without ml_dtypes.
"""

import argparse
import dataclasses
import datetime
import itertools
import json
import math
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.gpu import ROOT
from benchmarks.tables import Samples, Table
from spillcache import Field, SpillCache
from spillcache._base import kernel

AIMS = {0.1: 1.01, 0.5: 1.03, 2.0: None}  # for each GB/s of outputs, the time against discarding them
BUDGET_GB, TOP_K = 0.5, 64
TESTS_S = 200  # the timings take about as long again, which leaves the whole under eight minutes
RATE, TIME = "outputs GB/s", "time against discarding"

Step = Callable[[], torch.Tensor]
Sink = Callable[[torch.Tensor], object]


@dataclasses.dataclass(frozen=True)
class Settings:
    device: torch.device
    seconds: float
    rounds: int
    dir: str | None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def time(self, step: Step, sink: Sink, steps: int) -> float:
        """An untimed step comes first. What it leaves to do stands in for what the last one leaves."""
        sink(step())
        self._settle()
        began = time.perf_counter()
        for _ in range(steps):
            sink(step())
        self._settle()
        return time.perf_counter() - began

    def _settle(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)


class PinnedBuffers:
    """The careful hand-written way: copy without waiting, and move each batch to a list two steps later."""

    def __init__(self, like: list[torch.Tensor], kept: list[Any]) -> None:
        self._kept, self._on_gpu = kept, like[0].is_cuda
        self._free = [
            [torch.empty_like(x, device="cpu", pin_memory=self._on_gpu) for x in like] for _ in "ab"
        ]
        self._flying: deque[tuple[list[torch.Tensor], Any]] = deque()

    def __call__(self, tensors: list[torch.Tensor]) -> None:
        if not self._free:
            buffers, event = self._flying.popleft()
            if event:
                event.synchronize()
            self._kept.append([buffer.clone() for buffer in buffers])
            self._free.append(buffers)
        buffers = self._free.pop()
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self._flying.append((buffers, torch.cuda.current_stream().record_event() if self._on_gpu else None))


def _model(settings: Settings, vocabulary: int) -> tuple[Any, torch.Tensor]:
    """A Llama of about a billion weights, or a toy for a rehearsal, and a batch for it."""
    hidden, layers, tokens = (2048, 16, (4, 512)) if settings.on_gpu else (64, 1, (2, 16))
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        use_cache=False,
    )
    with settings.device:
        model = transformers.LlamaForCausalLM(config).eval()
        return model.half() if settings.on_gpu else model, torch.randint(vocabulary, tokens)


def _discard(outputs: torch.Tensor) -> None:
    pass


def at_rate(gb_per_s: float, settings: Settings) -> Table:
    model, ids = _model(settings, 1000)
    ids = ids.repeat(4, 1)  # so that a step takes the device far longer than it takes to launch

    def step() -> torch.Tensor:
        return (model.model(ids).last_hidden_state @ head).half()

    width = 64
    for _ in range(4):  # the head's width sets the rate
        head = torch.randn(model.config.hidden_size, width, device=settings.device, dtype=model.dtype)
        rate = step().nbytes / 1e9 / (settings.time(step, _discard, 3) / 3)
        width = min(max(1, round(width * gb_per_s / rate)), 20_000)
    table = _compare(f"About {gb_per_s:g} GB/s of outputs", step, Field(), lambda x: [x], settings)
    ratios = np.log(table.samples["spillcache"][TIME])
    if settings.on_gpu and (aim := AIMS[gb_per_s]):
        means = np.random.default_rng(0).choice(ratios, (10_000, len(ratios))).mean(axis=1)
        table.target(
            TIME, np.exp(ratios.mean()), "<", aim, np.exp(np.percentile(means, [2.5, 97.5])).tolist()
        )
    return table


def with_topk(settings: Settings) -> Table:
    model, ids = _model(settings, 152_000)

    def by_hand(logits: torch.Tensor) -> list[torch.Tensor]:
        values, indices = logits.topk(TOP_K)
        return [values, indices.int(), logits.float().logsumexp(-1)]

    title = f"The top {TOP_K} of 152,000 logits, and their logsumexp"
    return _compare(title, lambda: model(ids).logits.half(), Field(topk=TOP_K), by_hand, settings)


def _compare(
    title: str,
    step: Step,
    field: Field,
    by_hand: Callable[[torch.Tensor], list[torch.Tensor]],
    settings: Settings,
) -> Table:
    first, kept = step(), []
    pinned = PinnedBuffers(by_hand(first), kept)
    steps = math.ceil(settings.seconds / (settings.time(step, _discard, 3) / 3))
    with (
        tempfile.TemporaryDirectory(prefix="spillcache-benchmark-", dir=settings.dir) as folder,
        SpillCache(Path(folder, "cache"), budget_gb=BUDGET_GB, fields={"output": field}) as cache,
    ):
        sinks: dict[str, Sink] = {
            "discarding": _discard,
            "spillcache": cache.append,
            ".cpu() into a list": lambda x: kept.append([part.to("cpu", copy=True) for part in by_hand(x)]),
            "pinned buffers": lambda x: pinned(by_hand(x)),
        }
        cache.append(first)
        while not (field.topk or cache.stats().spilled):  # from here on, every byte is written
            cache.append(first)
        samples: Samples = {name: {RATE: [], TIME: []} for name in sinks}
        for turn in range(settings.rounds):
            seconds, order = {}, [*sinks][:: -1 if turn % 2 else 1]
            for name in itertools.islice(itertools.cycle(order), turn // 2, turn // 2 + len(order)):
                seconds[name] = settings.time(step, sinks[name], steps)
                cache.flush()  # so that no one else runs beside its threads
                kept.clear()
            for name, row in samples.items():
                row[RATE].append(round(steps * first.nbytes / 1e9 / seconds[name], 4))
                row[TIME].append(round(seconds[name] / seconds["discarding"], 4))
        cache.append(last := step())
        _check(cache, first, last, by_hand)
        stats = cache.stats()
    note = (
        f"{settings.rounds} rounds of {steps} batches of {first.nbytes / 1e6:,.1f} MB, in changing order. "
        "Only spillcache writes to disk, and it is flushed off the clock after each round. In all it took "
        f"{stats.total_gb:.3g} GB into a budget of {BUDGET_GB} GB, and waited {stats.wait_s:.2f} s for the "
        "disk."
    )
    return Table(title, note, samples)


def _check(cache: SpillCache, first: torch.Tensor, last: torch.Tensor, by_hand: Callable[..., Any]) -> None:
    """The first and last batches read back. Indices are left out, since ties may come in any order."""
    fields = cache.view().fields
    for batch, rows in ((first, slice(len(first))), (last, slice(-len(last), None))):
        for (path, stored), expected in zip(fields.items(), by_hand(batch), strict=True):
            if not path.endswith("indices"):
                rtol = 1e-5 if path.endswith("logsumexp") else 0
                np.testing.assert_allclose(stored[rows], expected.cpu().numpy(), rtol, equal_nan=False)


def run_tests(settings: Settings) -> dict[str, Any]:
    """A rehearsal runs the same tests against the fake GPU."""
    marker = "gpu" if settings.on_gpu else "fake_gpu"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marker]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TESTS_S)
        passed, output = done.returncode == 0, done.stdout + done.stderr
    except subprocess.TimeoutExpired as error:
        passed, output = False, f"{(error.stdout or b'').decode()}\nStopped after {TESTS_S} s."
    print(output, flush=True)
    return {"marker": marker, "passed": passed, "output": output}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks gpu", description=__doc__)
    option = parser.add_argument
    option("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses it (default: cuda)")
    option("--json", type=Path, default=Path("gpu-results.json"), help="(default: %(default)s)")
    option("--seconds", type=float, default=1.0, help="for each contender in a round (default: 1)")
    option("--rounds", type=int, default=8, help="(default: 8)")
    option("--dir", help="a folder on the disk to write to, with 25 GB free (default: the temporary folder)")
    return parser


def main(arguments: list[str], build_error: str | None) -> str | None:
    """Saves after each part, and says which failed, if any did."""
    parser = _parser()
    args = parser.parse_args(arguments)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. --device cpu rehearses the command without one.")
    if not args.seconds > 0 or args.rounds < 1:
        parser.error("--seconds and --rounds must be positive")
    settings, began = (
        Settings(torch.device(args.device), args.seconds, args.rounds, args.dir),
        time.monotonic(),
    )
    results: dict[str, Any] = {
        "date": datetime.date.today().isoformat(),
        "device": torch.cuda.get_device_name() if settings.on_gpu else "cpu, as a rehearsal",
        "python": platform.python_version(),
        "versions": {module.__name__: module.__version__ for module in (torch, np, transformers)},
        "kernel": {"in_use": kernel.IN_USE, "status": kernel.STATUS, "build_error": build_error},
        "tests": run_tests(settings),
        "tables": {},
    }
    results["failed"] = [] if results["tests"]["passed"] else ["tests"]
    parts = {f"{rate:g} GB/s": partial(at_rate, rate) for rate in AIMS} | {"topk": with_topk}
    for name, part in parts.items():
        try:
            with torch.no_grad():
                table = part(settings)
        except Exception:
            traceback.print_exc()
            results["failed"].append(name)
        else:
            print(table.markdown(), flush=True)
            results["tables"][name] = dataclasses.asdict(table)
        results["took_s"] = round(time.monotonic() - began)
        args.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    print(f"Saved in {args.json}, after {results['took_s']} s. Codec: {kernel.STATUS}.", file=sys.stderr)
    return f"These parts failed: {', '.join(results['failed'])}" if results["failed"] else None
