"""Each simulated GPU has a generator of its own, so seeding it leaves the CPU's numbers alone."""

from __future__ import annotations

from typing import Any

import torch

from distlab.probe.gpus.devices import node
from distlab.probe.gpus.patching import provide

_CpuGenerator = torch._C.Generator
_REAL_STATE_BYTES = 16

generators: list[Any] = []


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _CpuGenerator)


class Generator(metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, whose constructor cannot be patched."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _CpuGenerator(device if node.place(device) is None else "cpu")


def get_rng_state(device: Any = "cuda") -> Any:
    return generators[node.index(device)].get_state()


def set_rng_state(new_state: Any, device: Any = "cuda") -> None:
    generator = generators[node.index(device)]
    if new_state.numel() == _REAL_STATE_BYTES:
        # From a checkpoint of a real GPU: a seed, then an offset.
        generator.manual_seed(int.from_bytes(bytes(new_state[:8].tolist()), "little"))
    else:
        generator.set_state(new_state)


def get_rng_state_all() -> list[Any]:
    return [get_rng_state(index) for index in range(len(node.visible()))]


def manual_seed(seed: int) -> None:
    for generator in generators[node.current : node.current + 1]:
        generator.manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    manual_seed(_CpuGenerator().seed())


def seed_all() -> None:
    manual_seed_all(_CpuGenerator().seed())


def install() -> None:
    generators.extend(_CpuGenerator() for _ in range(node.count))
    seed_all()
    torch.Generator = Generator
    provide(
        torch.cuda,
        default_generators=tuple(generators),
        get_rng_state=get_rng_state,
        get_rng_state_all=get_rng_state_all,
        set_rng_state=set_rng_state,
        manual_seed=manual_seed,
        manual_seed_all=manual_seed_all,
        seed=seed,
        seed_all=seed_all,
        initial_seed=lambda: generators[node.index()].initial_seed(),
    )
