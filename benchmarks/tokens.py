"""Tokens a second on TVM beside ONNX Runtime and OpenVINO, in alternating rounds.

Each peer runs its own quantizer's model and calib's, and the fastest of all counts. A prompt gives
logits for every position. Files are made once; delete one from the cache to make it again.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import calib
from benchmarks.decoders import DECODERS, FORMATS, TVM, prepared
from benchmarks.generation import Turn, open_file, take_turn
from benchmarks.scorecard import table_line
from calib.cpus import describe_cpu, physical_cores

_TARGET = 1.1
_CALIBRATION_TEXTS, _SENTENCES = 10, 5  # Of each text.
_STREAMED_BYTES = 2**29  # Far more than any cache holds.
_COLUMNS = ["Model", "Bits", "Runtime, file", "Prompt", "Decoding", "Of bandwidth", "Same tokens"]


def bandwidth(threads: int) -> float:
    """The most bytes a second that so many threads read from memory, in a few tries."""
    # Each thread reads two arrays at once, which is faster than one after the other.
    halves = np.ones((2, threads, _STREAMED_BYTES // 8 // threads), np.float32)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(np.dot, *halves))
            seconds.append(time.perf_counter() - start)
    return halves.nbytes / min(seconds)


def sentences(data: Path, split: str) -> list[str]:
    lines = (data / "sst2" / f"{split}.tsv").read_text(encoding="utf-8").splitlines()
    return [line.rpartition("\t")[0] for line in lines]


def race(name: str, files: dict[str, Path], options: argparse.Namespace) -> dict[str, list[Turn]]:
    """The first round only warms up."""
    from transformers import AutoTokenizer

    text = " ".join(sentences(options.data, "evaluation"))
    tokenize, length = AutoTokenizer.from_pretrained(DECODERS[name]), options.prompt + options.steps
    tokens = tokenize(text, return_tensors="np", truncation=True, max_length=length).input_ids
    shapes = {
        x.name: x.shape or () for x in calib.load_model(files[TVM].with_name("float.onnx")).inputs
    }
    turns: dict[str, list[Turn]] = {contestant: [] for contestant in files}
    with ExitStack() as stack:
        workers = []
        for contestant, path in files.items():
            worker = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            worker.submit(open_file, path, options.threads).result()
            workers.append((contestant, worker))
        for _ in range(options.rounds + 1):
            for contestant, worker in workers:
                turn = worker.submit(take_turn, shapes, tokens, options.prompt, options.clock)
                turns[contestant].append(turn.result())
            workers = workers[1:] + workers[:1]  # Nobody always goes first.
    return {contestant: each[1:] for contestant, each in turns.items()}


def report(name: str, bits: int, options: argparse.Namespace, bytes_a_second: float) -> bool:
    """Print the rows of one model at one width, and say whether TVM meets its target."""
    lines = sentences(options.data, "calibration")[: _CALIBRATION_TEXTS * _SENTENCES]
    texts = [" ".join(lines[at : at + _SENTENCES]) for at in range(0, len(lines), _SENTENCES)]
    files = dict(prepared(name, bits, texts, options.cache))
    turns, speeds = race(name, files, options), {}
    for contestant, taken in turns.items():
        prompt = options.prompt / statistics.median(turn.prompt_seconds for turn in taken)
        decoding = 1 / statistics.median(statistics.mean(turn.step_seconds) for turn in taken)
        speeds[contestant] = prompt, decoding
        # A step reads every weight once, and they are nearly all of TVM's library.
        share = decoding * files[TVM].stat().st_size / bytes_a_second
        same = np.mean(taken[0].choices == turns[TVM][0].choices)
        cells = [f"{prompt:.0f}", f"{decoding:.1f}", f"{share:.0%}", f"{same:.0%}"]
        print(table_line([name, str(bits), contestant, *cells]))
    ratios = np.divide(speeds.pop(TVM), np.max(list(speeds.values()), axis=0))
    cells = [f"**{ratio:.2f}**" for ratio in ratios]
    print(table_line([name, str(bits), "**TVM over the fastest**", *cells, "", ""]), flush=True)
    return bool(ratios.min() >= _TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see benchmarks/reference.py")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/calib/benchmarks")
    parser.add_argument("--models", nargs="+", choices=DECODERS, default=list(DECODERS))
    parser.add_argument("--bits", nargs="+", type=int, choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--prompt", type=int, default=128, help="its tokens")
    parser.add_argument("--steps", type=int, default=32, help="tokens to decode after it")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=physical_cores())
    parser.add_argument(
        "--clock",
        choices=["perf_counter", "process_time"],
        default="perf_counter",
        help="on a busy machine, compare the CPU time of one thread",
    )
    options = parser.parse_args()

    speed = bandwidth(options.threads)
    print(f"{describe_cpu()}, {options.threads} threads, reading {speed / 1e9:.1f} GB/s\n")
    print(table_line(_COLUMNS), table_line(["---"] * len(_COLUMNS)), sep="\n")
    met = [report(name, bits, options, speed) for name in options.models for bits in options.bits]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
