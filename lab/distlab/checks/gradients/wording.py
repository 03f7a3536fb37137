"""What `gradients` says of a step that it compared."""

from __future__ import annotations

from dataclasses import dataclass

from distlab.base.words import counted
from distlab.checks.gradients.diagnosis import Cause
from distlab.checks.gradients.experiments import RANKS
from distlab.checks.gradients.settings import GRADIENT_MISMATCH
from distlab.checks.gradients.steps import Step
from distlab.history.history import History
from distlab.history.result import Finding, Note, SideBySide, SideBySideRow

_MOST_NAMED, _MOST_ROWS = 4, 12
_FIXES = {
    "larger": "Average the gradients over the ranks: divide their sum by the world size, once.",
    "smaller": "Divide by the world size only once. DDP and FSDP already average the gradients. "
    "If the loss gathers other ranks' outputs, gather them with their gradients.",
    "counts": "Divide each rank's summed loss by the count of all ranks: all-reduce the count, and multiply the loss "
    "by the world size if gradients are averaged. Under Trainer, turn average_tokens_across_devices on.",
    "clipping": "Clip after the gradients are averaged, by the norm of all of them. "
    "Under FSDP, call model.clip_grad_norm_.",
    "parameters": "Reduce every parameter's gradient in the same way, once, after the last backward pass of a step.",
    "gathering": "Gather other ranks' outputs with their gradients, as torch.distributed.nn.functional.all_gather "
    "does. The plain all_gather passes no gradient back.",
}


@dataclass
class Compared:
    number: int
    """From 1."""
    ranks: Step
    one: Step | None
    cause: Cause

    @property
    def world(self) -> int:
        return len(self.ranks.sketches)


def finding_of(compared: Compared, history: History, job: str) -> Finding:
    cause, sketch = compared.cause, compared.ranks.first
    kind = "parameters" if cause.kind == "unaveraged" else cause.kind
    finding = Finding(kind=GRADIENT_MISMATCH.name, message=_message(compared), job=job, what=[kind], runs=[RANKS])
    finding.ranks = list(range(compared.world))
    finding.source = history.source((sketch.clip_stack if kind == "clipping" else None) or sketch.stack)
    finding.fix = _FIXES[("larger" if cause.factor > 1 else "smaller") if kind == "factor" else kind]
    if kind == "factor":
        finding.expected, finding.actual = 1.0, float(f"{cause.factor:.3g}")
    if compared.one:
        finding.evidence = [f"compared at step {compared.number}, with the same weights and samples, and no dropout"]
    return finding


def _message(compared: Compared) -> str:
    cause, ranks, one = compared.cause, compared.ranks, compared.one
    on_ranks = f"on {compared.world} ranks"
    if one is None:
        return f"the ranks step on different gradients for {_parameters(compared)}, so these were not averaged"
    differs = f"differs by {_percent(ranks.gradient.distance(one.gradient))} from one process's on the same samples"
    if cause.kind == "factor":
        before = " before clipping" if ranks.is_clipped or one.is_clipped else ""
        return f"the gradient {on_ranks} is {_times(cause.factor)} one process's on the same samples{before}"
    if cause.kind == "counts":
        return (
            f"the ranks are weighted by their own counts of tokens or samples, so the gradient {on_ranks} {differs}: "
            f"their samples weigh {_percents(cause.shares)}, and should weigh {_percents(cause.right_shares)}"
        )
    if cause.kind == "gathering":
        return f"the loss {on_ranks} is one process's, yet the gradient of {_parameters(compared)} {differs}"
    if cause.kind == "clipping" and cause.factor != 1:
        return f"the ranks clip a gradient that is {_times(cause.factor)} the average, so theirs {differs}"
    if cause.kind == "clipping":
        is_sharded = sum(bool(each) for each in ranks.shards) > 1
        whose = "its own shard" if is_sharded else "its own gradient, before the average"
        norms = f" ({min(ranks.norms):.3g} to {max(ranks.norms):.3g})" if ranks.has_own_norms else ""
        return f"each rank clips by the norm of {whose}{norms}, so the gradient {on_ranks} {differs}"
    how = "differs from" if cause.factor == 1 else f"is {_times(cause.factor)}"
    return f"{on_ranks} the gradient of {_parameters(compared)} {how} one process's on the same samples"


def note_of(compared: Compared, job: str) -> Note | None:
    cause, ranks = compared.cause, compared.ranks
    if cause.kind == "sum":
        message = (
            f"the loss is a sum over the batch and the ranks' gradients are averaged, so the gradient on "
            f"{compared.world} ranks is {_times(cause.factor)} one process's on the same samples. "
            "Multiply the loss by the world size if that is not meant"
        )
        return Note(kind="summed-loss", message=message, job=job)
    if ranks.has_own_norms and len(ranks.first.clips) == 1 and ranks.first.clips[0][1] < 100 * max(ranks.norms):
        message = (
            "clip_grad_norm_ finds another norm on each rank. None was above the limit in the steps that were "
            f"compared, and the step will differ from one process's once one is. {_FIXES['clipping']}"
        )
        return Note(kind="own-norm", message=message.removesuffix("."), job=job)
    return None


def table_of(compared: Compared, reference: str) -> list[SideBySide]:
    ranks, one = compared.ranks, compared.one
    if one is None:
        return []
    differing = ranks.gradient.differing(one.gradient, max(ranks.tolerance, one.tolerance))
    table = SideBySide(
        title=f"The gradients of step {compared.number}, by their estimated norms",
        columns=[f"{compared.world} ranks", "one process", "distance"],
        runs=[RANKS, reference, ""],
    )
    names = sorted(ranks.sizes, key=lambda name: name not in differing)[:_MOST_ROWS]
    pairs = [("all parameters", ranks.gradient, one.gradient, bool(differing))]
    pairs += [(name, ranks.gradient.of(name), one.gradient.of(name), name in differing) for name in names]
    for label, actual, right, differs in pairs:
        distance = _percent(actual.distance(right)) if differs else "rounding"
        cells = [f"{actual.norm:.3g}", f"{right.norm:.3g}", distance]
        table.rows.append(SideBySideRow(label=label, cells=cells, differs=differs))
    return [table]


def _parameters(compared: Compared) -> str:
    names, total = compared.cause.names, len(compared.ranks.sizes)
    if len(names) == total > 1:
        return f"all {counted(total, 'parameter')}"
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"{', '.join(names[:_MOST_NAMED])}{more}"


def _times(factor: float) -> str:
    return f"1/{1 / factor:.3g} of" if 0 < factor < 0.75 else f"{factor:.3g} times"


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.0f}%"


def _percents(shares: list[float]) -> str:
    return ", ".join(f"{max(0.0, 100 * each):.3g}%" if each > 1e-3 else "0%" for each in shares)
