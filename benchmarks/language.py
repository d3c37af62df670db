"""What quantizing does to a language model's next tokens, its file, and the memory that it takes.

The texts are SST-2's sentences, joined. Calibrating and quantizing run in a fresh process, from a
folder with the float graph and its tokenizer. The peers' files are cached, since NNCF's GPTQ takes
far longer than all the rest; `--peers` chooses among them.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

import calib
from benchmarks import decoders, fresh
from benchmarks.datasets import joined_sentences
from benchmarks.generation import Shapes, opened, prompt_feed
from benchmarks.weight_peers import PEERS
from calib.cpus import physical_cores
from calib.text import aligned

_SENTENCES = 6  # In a text, which is then about 140 tokens.
_SUFFIXES = {"onnxruntime": ".onnx", "openvino": ".xml", "tvm": ".so"}
_FEWEST_KEPT, _MOST_PERPLEXITY = 0.9, 0.01


class Row(NamedTuple):
    divergence: float  # From the float model, in nats for a token.
    kept: float  # The share of next tokens that are the float model's.
    perplexity: float  # As a share of the float model's, less one.
    megabytes: float


def measure(path: Path, shapes: Shapes, exact: list[np.ndarray], texts: list[np.ndarray]) -> Row:
    sums = np.zeros(3)
    for tokens, wanted, got in zip(texts, exact, _predictions(path, shapes, texts), strict=True):
        lost = wanted - got
        kept = np.count_nonzero(got.argmax(axis=1) == wanted.argmax(axis=1))
        divergence = (np.exp(wanted) * lost).sum(dtype=np.float64)
        sums += divergence, kept, lost[np.arange(len(lost)), tokens[1:]].sum()
    divergence, kept, loss = sums / sum(len(tokens) - 1 for tokens in texts)
    return Row(divergence, kept, math.expm1(loss), _bytes(path) / 1e6)


def _bytes(path: Path) -> int:
    files = (path, path.with_suffix(".bin") if path.suffix == ".xml" else Path(f"{path}.data"))
    return sum(file.stat().st_size for file in files if file.exists())


def _predictions(path: Path, shapes: Shapes, texts: list[np.ndarray]) -> Iterator[np.ndarray]:
    """The log-probabilities after each token but the last, from a file in its plain runtime."""
    step = opened(path, physical_cores())
    for tokens in texts:
        feed = prompt_feed(shapes, tokens[None])
        yield log_softmax(step([feed[name] for name in shapes])[0][0, :-1], axis=1)


def _export(name: str, folder: Path) -> None:
    from transformers import AutoConfig, AutoTokenizer

    for part in (AutoConfig, AutoTokenizer):
        part.from_pretrained(name).save_pretrained(folder)
    decoders.export_float(name, folder / "model.onnx")


def _calibrate(source: Path, texts: list[str], format: str, output: Path) -> None:
    """All that the limit on memory covers."""
    calibration = calib.calibrate(source, texts, formats=format)
    calibration.save(output.with_suffix(".calib"))
    calib.quantize(source, calibration).save(output)


def _quantize(source: Path, backend: str, output: Path) -> None:
    calibration = calib.Calibration.load(output.with_suffix(".calib"))
    calib.quantize(source, calibration, backend).save(output)


def _files(
    source: Path, texts: list[str], tokens: list[np.ndarray], options: argparse.Namespace
) -> Iterator[tuple[str, Path, fresh.Cost | None]]:
    for format in options.formats:
        named = format if format == "auto" else f"{format}:{options.block}"
        first = source.with_name(f"calib-{format}.onnx")
        cost = fresh.cost(partial(_calibrate, source, texts, named, first))
        yield f"calib {format}, onnxruntime", first, cost
        for backend in (each for each in options.backends if each != "onnxruntime"):
            path = first.with_suffix(_SUFFIXES[backend])
            fresh.cost(partial(_quantize, source, backend, path))
            yield f"calib {format}, {backend}", path, None
    for peer in options.peers:
        (suffix, write), plain = PEERS[peer], source.with_name("products.onnx")
        if not plain.exists():
            fresh.cost(partial(decoders.as_plain_products, source / "model.onnx", plain))
        if not (path := source.with_name(f"{peer}-{options.block}{suffix}")).exists():
            fresh.cost(partial(write, plain, tokens, options.block, path))
        yield peer, path, None


def misses(rows: dict[str, Row], peaks: dict[str, float], float_gigabytes: float) -> Iterator[str]:
    """The targets that these figures miss. Peaks are in GB, by the name of a row."""
    shares = {"ort": 0.5, "nncf": 1.0}  # Of a peer's divergence, the most that calib may have.
    for name, row in rows.items():
        if name.startswith("calib auto") and row.kept < _FEWEST_KEPT:
            yield f"{name} keeps under {_FEWEST_KEPT:.0%} of next tokens"
        if name.startswith("calib auto") and abs(row.perplexity) > _MOST_PERPLEXITY:
            yield f"{name} changes perplexity by over {_MOST_PERPLEXITY:.0%}"
        if not name.startswith("calib w4"):
            continue
        for peer in (each for each in rows if each in PEERS):
            if row.divergence > (share := shares[peer.partition("-")[0]]) * rows[peer].divergence:
                yield f"{name} diverges over {share:g} times as much as {peer}"
        if peaks.get(name, 0) > 2 * float_gigabytes + 1:
            yield f"{name} takes over twice the float weights plus 1 GB"


def meets_targets(name: str, options: argparse.Namespace) -> bool:
    from transformers import AutoTokenizer

    source = options.cache / f"{name}-language" / "float"
    if not (graph := source / "model.onnx").exists():
        fresh.cost(partial(_export, decoders.DECODERS[name], source))
    tokenize = AutoTokenizer.from_pretrained(source)
    texts = joined_sentences(options.data, "calibration", _SENTENCES)
    unseen = joined_sentences(options.data, "evaluation", _SENTENCES)[: options.texts]
    tokens, judged = ([np.array(x) for x in tokenize(each).input_ids] for each in (texts, unseen))
    shapes = {spec.name: spec.shape for spec in calib.load_model(graph).inputs}
    rows, peaks, exact = {}, {}, list(_predictions(graph, shapes, judged))
    table = [("", "KL", "Next tokens", "Perplexity", "MB", "Peak GB", "Seconds")]
    for title, path, cost in _files(source, texts, tokens, options):
        rows[title] = row = measure(path, shapes, exact, judged)
        figures = f"{row.divergence:.4f} {row.kept:.1%} {row.perplexity:+.2%} {row.megabytes:.0f}"
        spent = f"{cost.gigabytes:.2f} {cost.seconds:.0f}" if cost else "- -"
        peaks[title] = cost.gigabytes if cost else 0
        table.append((title, *figures.split(), *spent.split()))
        print(*table[-1], file=sys.stderr, flush=True)
    missed = list(misses(rows, peaks, _bytes(graph) / 1e9))
    print(f"{name}: {_bytes(graph) / 1e6:.0f} MB in float, on {sum(map(len, judged))} tokens")
    print(*aligned(table, (0,), 1), *(f"MISSED: {each}" for each in missed), "", sep="\n")
    return not missed


def main() -> int:
    parser, models = argparse.ArgumentParser(description=__doc__), list(decoders.DECODERS)
    parser.add_argument("--data", type=Path, required=True, help="see benchmarks/reference.py")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/calib/benchmarks")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    formats = ["auto", "w4", "w4a8"]
    parser.add_argument("--formats", nargs="*", choices=formats, default=formats)
    parser.add_argument("--backends", nargs="+", choices=_SUFFIXES, default=list(_SUFFIXES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--block", type=int, default=32, help="how many weights share a scale")
    parser.add_argument(
        "--texts", type=int, default=16, help="to judge on, of 146; each takes 30 MB"
    )
    options = parser.parse_args()
    met = [meets_targets(name, options) for name in options.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
