"""The per-example gradients of one pass: their norms, and their weighted sum."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushgrad._kernels import products_for
from hushgrad._per_example.factors.chunked import Chunked
from hushgrad._per_example.factors.combining import Bundle, Form, bundle_small, combine
from hushgrad._per_example.factors.grouped import Grouped
from hushgrad._per_example.factors.held import HeldSums
from hushgrad._per_example.factors.kinds import Factors, GhostFactors, Patches, Rows, joined_rows
from hushgrad._per_example.factors.norms import measure, safe_norms
from hushgrad._torch.devices import Download, upload_numbers
from hushgrad._torch.precision import full_precision, wide_dtype
from hushgrad._torch.private import add_each, copy_each

_METHODS: dict[type, str] = {
    GhostFactors: "ghost",
    Patches: "ghost",
    Grouped: "ghost",
    Chunked: "chunks",
    Rows: "rows",
}


class Clipper(NamedTuple):
    """The arguments of `ClippedGradients` for one step, and its clipping norm."""

    clip_factors_for: Callable[[Tensor], Tensor]
    groups: Mapping[str, int]
    resolutions: Sequence[float]
    clipping_norm: float


class ExampleGradients:
    """The losses [batch] of one pass, and each parameter's combined terms. Some may come as `bundles` already."""

    def __init__(
        self,
        losses: Tensor,
        terms: Mapping[str, Sequence[Factors]],
        form: Form,
        bundles: Sequence[Bundle] = (),
    ) -> None:
        self.losses, self.form, self.bundles = losses, form, bundles
        self.summed: HeldSums | None = None  # in place of terms, if the pass has gone on to the sums
        with full_precision(losses.device):
            self.terms = {name: combine(kept, form) for name, kept in terms.items() if kept}
        for bundle in bundles:
            self.terms |= bundle.apart()

    def summary(self) -> dict[str, tuple[str, int]]:
        """For each parameter that was used, the kinds of its terms and their bytes."""
        if self.summed:
            return self.summed.kept
        return {name: kinds_and_bytes(kept) for name, kept in self.terms.items()}


class MicroBatchGradients(NamedTuple):
    """The gradients of some examples."""

    gradients: ExampleGradients
    real: bool  # false for a padding example, which only keeps this process's collectives in step
    last: bool  # of the logical batch
    rows: Sequence[int] | None = None  # those that count, if not all do; the others' losses are NaN
    indices: Sequence[int] = ()  # theirs in the dataset


def kinds_and_bytes(terms: Sequence[Factors]) -> tuple[str, int]:
    kinds = " + ".join(_METHODS.get(type(term), "dense") for term in terms)
    return kinds, sum(tensor.nbytes for term in terms for tensor in term.tensors)


class ClippedGradients:
    """Measures `gradients`, and gives each example its clip factors. Each parameter's sum can then be taken once.

    An example whose loss or gradient is not finite has the norm NaN and adds nothing to any sum. One whose norm
    would be lost to rounding is taken out of the batch and handled in float64. To learn of those the host must
    wait for the device. It does so once, after it has queued the first sums.

    Args:
        gradients: they give up their terms, each of which is freed as its sum is taken.
        clip_factors_for: from norms [groups, batch] in float64, on any device, to factors of that shape.
        groups: the group of each parameter; by default there is one.
        resolutions: for each group, the norm below which no more digits are needed.
    """

    def __init__(
        self,
        gradients: ExampleGradients,
        clip_factors_for: Callable[[Tensor], Tensor],
        groups: Mapping[str, int] | None = None,
        resolutions: Sequence[float] = (0.0,),
    ) -> None:
        self._terms, self._clip_factors_for, losses = gradients.terms, clip_factors_for, gradients.losses
        self._groups = dict.fromkeys(self._terms, 0) if groups is None else groups
        self._devices = {name: kept[0].tensors[0].device for name, kept in self._terms.items()}
        self._products = {device: products_for(device) for device in set(self._devices.values())}
        with full_precision(losses.device):
            bundles = list(gradients.bundles) if len(resolutions) == 1 else []
            done = {name for bundle in bundles for name in bundle.sizes}
            loose = (
                {name: kept for name, kept in self._terms.items() if name not in done}
                if done
                else self._terms
            )
            bundles += bundle_small(loose, self._groups, gradients.form, self._products)
            self._bundles = {name: bundle for bundle in bundles for name in bundle.sizes}
            measured = self._measure(bundles, losses, len(resolutions))
            norms, trusted = safe_norms(measured, upload_numbers(resolutions, losses.device))
            trusted &= losses.isfinite()
            self._download = Download(torch.cat([norms, losses[None], trusted[None]]))
            clip_factors = clip_factors_for(norms).where(trusted, 0).contiguous()
        self._clip_factors = {device: clip_factors.to(device).unbind() for device in self._products}
        self._bundled_sums: dict[str, Tensor] = {}
        self._settled: tuple[Tensor, Tensor] | None = None
        self._in_float64: dict[int, Tensor] = {}  # for each such example, its clip factors [groups, 1]

    def _measure(self, bundles: Sequence[Bundle], losses: Tensor, groups: int) -> Tensor:
        parts: dict[tuple[int, torch.device], list[Sequence[Factors]]] = defaultdict(list)
        for bundle in bundles:
            parts[bundle.group, bundle.term.values.device].append([bundle.term])
        for name, terms in self._terms.items():
            if name not in self._bundles:
                parts[self._groups[name], self._devices[name]].append(terms)
        measured = losses.new_zeros(groups, 3, len(losses), dtype=torch.float64)
        for (group, device), together in parts.items():
            measured[group].add_(measure(together, self._products[device]).to(losses.device))
        return measured

    def settle(self) -> tuple[Tensor, Tensor]:
        """The norms [groups, batch] and the losses [batch], on the host in float64. The first call waits."""
        if self._settled is None:
            fetched = self._download.wait()
            norms, losses, trusted = fetched[:-2], fetched[-2], fetched[-1].tolist()
            for index in (index for index, is_trusted in enumerate(trusted) if not is_trusted):
                alone = self._norms_alone(index, len(norms)) if losses[index].isfinite() else None
                if alone is None or not alone.isfinite().all():
                    norms[:, index] = torch.nan
                else:
                    norms[:, index] = alone
                    self._in_float64[index] = self._clip_factors_for(norms)[:, index, None]
            self._settled = norms, losses
        return self._settled

    def _norms_alone(self, index: int, groups: int) -> Tensor:
        squared = torch.zeros(groups, dtype=torch.float64, device="cpu")
        for name, terms in self._terms.items():
            products = self._products[self._devices[name]]
            squared[self._groups[name]] += measure([in_float64(terms, index)], products)[0, 0].cpu()
        return squared.sqrt_()

    def has_rows(self, name: str, shape: torch.Size) -> bool:
        """Whether the sum for a table of `shape` can be taken as rows."""
        terms = self._terms.get(name, ())
        return len(terms) == 1 and isinstance(terms[0], Rows) and terms[0].split == shape

    def take_rows(self, name: str) -> tuple[Tensor, Tensor]:
        """A table's weighted sum as ids [n] and vectors [n, width], ids repeating."""

        def weighted(rows: Factors, clip_factors: Tensor) -> tuple[Tensor, Tensor]:
            assert isinstance(rows, Rows)
            return rows.ids, rows.weighted(clip_factors)

        together = weighted(self._terms[name][0], self._clip_factors[self._devices[name]][self._groups[name]])
        self.settle()
        return joined_rows([together, *(weighted(*pair) for pair in self._take_float64(name))])

    def add_to(self, outs: Mapping[str, Tensor], fresh: bool) -> None:
        """Add each parameter's Σᵢ clip_factors[i]·gradient i to its flat tensor, or overwrite that if `fresh`.

        Call it under `full_precision`.
        """
        if bundled := [name for name in outs if name in self._bundles]:
            (copy_each if fresh else add_each)([outs[name] for name in bundled], self._take_bundled(bundled))
        for name, out in outs.items():
            if name not in self._terms:
                if fresh:
                    out.zero_()
            elif name not in self._bundles:
                device = self._devices[name]
                clip_factors, products = (
                    self._clip_factors[device][self._groups[name]],
                    self._products[device],
                )
                for index, term in enumerate(self._terms[name]):
                    term.add_to(out, clip_factors, fresh and index == 0, products)
        self.settle()
        for name, out in outs.items():
            for term, clip_factors in self._take_float64(name):
                term.add_to(out, clip_factors, False, self._products[clip_factors.device])

    def _take_bundled(self, names: Sequence[str]) -> list[Tensor]:
        for name in names:
            if name not in self._bundled_sums:
                bundle, device = self._bundles[name], self._devices[name]
                values = bundle.term.values
                total = values.new_empty(values.shape[1], dtype=wide_dtype(values.dtype))
                bundle.term.add_to(
                    total, self._clip_factors[device][bundle.group], True, self._products[device]
                )
                self._bundled_sums.update(
                    zip(bundle.sizes, total.split([*bundle.sizes.values()]), strict=True)
                )
        return [self._bundled_sums.pop(name) for name in names]

    def _take_float64(self, name: str) -> Sequence[tuple[Factors, Tensor]]:
        """Free a parameter's terms, and return those of the examples that were taken out, with their clip factors."""
        terms = self._terms.pop(name, None)
        if not (terms and self._in_float64):
            return ()
        return [
            (term, clip_factors[self._groups[name]].to(self._devices[name]))
            for index, clip_factors in self._in_float64.items()
            for term in in_float64(terms, index)
        ]


def in_float64(terms: Sequence[Factors], index: int) -> Sequence[Factors]:
    """One example's, in a form whose norm needs no Gram sum."""
    return combine([term.example(index) for term in terms], "fast")
