"""Try each text architecture of the installed transformers:  python benchmarks/census.py [NAME ...]

Each is built as a tiny random model. It is "right" if its parts sum to its own logits, its
matrices are shares, and a padded batch gives each row's own numbers. It is "refused" on an
AltiError, and otherwise "wrong" or a "traceback".
"""

import argparse
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

import alti_lens as al

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))
import architectures


def verdict(kind, name, bridged):
    try:
        model = architectures.build(kind, name)
        if bridged:
            model = architectures.bridged(model)
        architectures.logits(model, kind, architectures.ROWS[0])
    except Exception as error:
        return "unbuilt", repr(error)
    try:
        faults = architectures.faults(model, kind)
    except al.AltiError as error:
        return "refused", str(error)
    except Exception:
        return "traceback", " ".join(traceback.format_exc().split()[-45:])
    return ("wrong", "; ".join(faults)) if faults else ("right", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="model types (default: all)")
    parser.add_argument("--bridge", action="store_true", help="go through TransformerBridge")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    torch.set_num_threads(1)
    counts = {kind: Counter() for kind in architectures.KINDS}
    for kind, name in architectures.every():
        if not options.names or name in options.names:
            result, why = verdict(kind, name, options.bridge)
            counts[kind][result] += 1
            print(f"{result:9} {kind:15} {name} {why[:330]}", flush=True)
    results = ("right", "refused", "wrong", "traceback", "unbuilt")
    print(f"\ntransformers {transformers.__version__}\n| |", " | ".join(results), "|")
    for kind, count in (counts | {"all": sum(counts.values(), Counter())}).items():
        print(f"| {kind} |", " | ".join(str(count[result]) for result in results), "|")


if __name__ == "__main__":
    main()
