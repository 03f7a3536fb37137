"""`make benchmark`: prints each ratio beside its baseline, with the median and the spread of the rounds."""

import argparse
import statistics
from collections import defaultdict

from benchmarks.measures import GROUPS, ROUNDS


def describe(samples):
    first = samples[0]
    figures = [each.value / (each.baseline or 1) for each in samples]
    median, unit = statistics.median(figures), "" if first.baseline else f" {first.unit}"
    beside = ""
    if first.baseline:
        value, baseline = (statistics.median(getattr(each, part) for each in samples) for part in ("value", "baseline"))
        beside = f"{value:.4g} / {baseline:.4g} {first.unit}"
    spread, limit = f"{min(figures):.3g} to {max(figures):.3g}", f"{first.limit:g}{unit}"
    cells = [first.name, f"{median:.3g}{unit}", spread, beside, limit + " MISSED" * (median > first.limit)]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--rounds", type=int, help="5 or 3 by default, as the group has it")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    print("| measure | median | spread | lab / baseline | target |\n| --- | --- | --- | --- | --- |", flush=True)
    for group in arguments.groups or GROUPS:
        rows = defaultdict(list)
        for _ in range(arguments.rounds or ROUNDS[group]):
            for sample in GROUPS[group]():
                rows[sample.name].append(sample)
        print("\n".join(map(describe, rows.values())), flush=True)


main()
