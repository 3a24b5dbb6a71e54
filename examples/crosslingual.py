"""Does correlating English and German word vectors improve their word similarities?

    python examples/crosslingual.py --data words_en_de
    python examples/crosslingual.py --data words_en_de --english en.vec --german de.vec

The folder holds tab-separated files with headers: `dictionary_en_de.tsv` (en, de, split; Glavas,
Litschko, Ruder and Vulic, 2019), and `ws353_*.tsv` and `simlex999_*.tsv` for `en` and `de`
(word1, word2, score; Finkelstein et al., 2002; Hill, Reichart and Korhonen, 2015; Leviant and
Reichart, 2015). Vectors come from a text file in word2vec's or GloVe's format, or from the input
embeddings of a Hugging Face model. Each benchmark's figures use the settings that did best on the
other one.
"""

import argparse
import csv
import itertools
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize
from tqdm import tqdm
from two_views import LinearCCA, TwoEncoders, mlp

from metaopt.nn import CCAProx
from metaopt.nn.functional import canonical_correlation

BENCHMARKS, LANGUAGES = ("ws353", "simlex999"), ("en", "de")
HIDDEN, BATCH, CHECKS = 512, 500, 5

Vectors = dict[str, Tensor]


def read_table(path: Path, *columns: str) -> list[tuple[str, ...]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        if not set(columns) <= set(reader.fieldnames or ()):
            raise SystemExit(f"{path} needs a header with the columns {', '.join(columns)}")
        return [tuple(row[column].lower() for column in columns) for row in reader]


def vectors_from_file(path: Path, words: set[str]) -> Vectors:
    """Case is ignored; such files list a word's most frequent spelling first."""
    vectors = {}
    with path.open(encoding="utf-8-sig") as file:
        for line in file:
            word, _, rest = line.strip().lower().partition(" ")
            # word2vec's first line holds just two counts.
            if word in words and word not in vectors and " " in rest:
                vectors[word] = torch.tensor([float(value) for value in rest.split()])
    if not vectors:
        raise SystemExit(f"{path} has none of the words: is each line a word, then its numbers?")
    return vectors


def vectors_from_model(name: str, words: set[str]) -> Vectors:
    """The mean embedding of a word's pieces, in the spelling that has the fewest."""
    from transformers import AutoModel, AutoTokenizer, logging

    logging.set_verbosity_error()  # It would list the weights that a bare encoder leaves unused.
    tokenizer = AutoTokenizer.from_pretrained(name)
    table = AutoModel.from_pretrained(name, use_safetensors=True).get_input_embeddings().weight

    def pieces(word):
        spellings = tokenizer([word, word.capitalize()], add_special_tokens=False)["input_ids"]
        return min(spellings, key=len)

    return {word: table.detach()[pieces(word)].float().mean(0) for word in words}


def load_vectors(source: str, words: set[str]) -> Vectors:
    """Of unit length and then centred, which helps every method, the baseline too."""
    is_file = Path(source).is_file()
    found = vectors_from_file(Path(source), words) if is_file else vectors_from_model(source, words)
    names = sorted(found)
    matrix = normalize(torch.stack([found[name] for name in names]))
    matrix -= matrix.mean(0)
    return dict(zip(names, matrix / matrix.std(), strict=True))


def spearman(encode, vectors: Vectors, pairs) -> float:
    first, second = (encode(torch.stack([vectors[pair[i]] for pair in pairs])) for i in (0, 1))
    human = [float(pair[2]) for pair in pairs]
    return 100 * spearmanr(cosine_similarity(first, second), human).statistic


def sides(encoders: TwoEncoders):
    return encoders.first, encoders.second


def principal_components(x: Tensor, width: int):
    directions = torch.linalg.eigh(x.T.cov()).eigenvectors[:, -width:]
    return lambda words: words @ directions


def deep(x, y, width, steps, weight_decay, lam=None):
    """Deep CCA. With `lam` the loss also has the correlation after the layer, as MetaProx's does.

    Words are compared on their codes' canonical variates. The layer's eval mode is affine, so it
    would change nothing there. Yields a few times on the way.
    """
    torch.manual_seed(0)
    encoders = TwoEncoders(*(mlp(view.shape[1], HIDDEN, width) for view in (x, y)))
    layer = CCAProx(width, width, lam=lam) if lam else None
    optimizer = torch.optim.Adam(encoders.parameters(), 1e-3, weight_decay=weight_decay, fused=True)
    for _ in range(CHECKS):
        for _ in range(steps // CHECKS):
            batch = torch.randperm(len(x))[:BATCH]
            codes = encoders(x[batch], y[batch])
            correlation = canonical_correlation(*codes)
            if layer:
                correlation = (correlation + canonical_correlation(*layer(*codes))) / 2
            optimizer.zero_grad()
            (-correlation / width).backward()
            optimizer.step()
        for weighted in (False, True):
            yield sides(LinearCCA(encoders, x, y, width, 1e-4, weighted))


def candidates(method, x, y, width, steps):
    """Pairs of functions that embed English and German vectors."""
    identity = TwoEncoders(nn.Identity(), nn.Identity())
    if method == "baseline":
        yield sides(identity)
    elif method == "PCA":
        yield principal_components(x, width), principal_components(y, width)
    elif method == "linear CCA":
        for ridge, weighted in itertools.product((1e-3, 1e-2, 0.1, 1.0, 10.0), (False, True)):
            yield sides(LinearCCA(identity, x, y, width, ridge, weighted))
    elif method == "DCCA":
        for decay in (1e-4, 1e-3, 3e-3, 1e-2):
            yield from deep(x, y, width, steps, decay)
    else:
        for decay, lam in itertools.product((1e-3, 1e-2), (10.0, 100.0)):
            yield from deep(x, y, width, steps, decay, lam)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--english", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--german", default="distilbert/distilbert-base-german-cased")
    parser.add_argument("--width", type=int, default=50)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    if args.english == args.german:
        print("Both languages' vectors come from one source, so they start out aligned.")

    dictionary = read_table(args.data / "dictionary_en_de.tsv", *LANGUAGES, "split")
    vectors, tests = [], {}
    for side, source in enumerate((args.english, args.german)):
        files = [args.data / f"{name}_{LANGUAGES[side]}.tsv" for name in BENCHMARKS]
        tables = [read_table(file, "word1", "word2", "score") for file in files]
        words = {word for table in tables for row in table for word in row[:2]}
        vectors.append(load_vectors(source, words | {row[side] for row in dictionary}))
        for name, file, table in zip(BENCHMARKS, files, tables, strict=True):
            tests[name, side] = [row for row in table if vectors[side].keys() >= set(row[:2])]
            print(f"{file.stem}: vectors for {len(tests[name, side])} of {len(table)} pairs")
    known = [row for row in dictionary if row[0] in vectors[0] and row[1] in vectors[1]]
    pairs = [row for row in known if row[2] == "train"]
    print(f"dictionary: vectors for {len(pairs)} training pairs")
    x, y = (torch.stack([vectors[side][row[side]] for row in pairs]) for side in (0, 1))

    @torch.no_grad()
    def scores(encoders):
        return [
            [spearman(encoders[side], vectors[side], tests[name, side]) for side in (0, 1)]
            for name in BENCHMARKS
        ]

    print("| method |", *(f"{name} {language} |" for name in BENCHMARKS for language in LANGUAGES))
    for method in ("baseline", "PCA", "linear CCA", "DCCA", "MetaProx"):
        tried = tqdm(candidates(method, x, y, args.width, args.steps), leave=False, disable=None)
        table = np.array([scores(encoders) for encoders in tried])  # setting, benchmark, language
        best = table.mean(2).argmax(0)
        print(f"| {method} |", *(f"{rho:.1f} |" for i in (0, 1) for rho in table[best[1 - i], i]))


if __name__ == "__main__":
    main()
