"""The per-example gradients of one pass: their norms, and their weighted sum."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushgrad._kernels import products_for
from hushgrad._per_example.factors.combining import Bundle, Form, bundle_small, combine
from hushgrad._per_example.factors.held import HeldSums
from hushgrad._per_example.factors.kinds import Factors, GhostFactors, Patches, Rows, joined_rows
from hushgrad._per_example.factors.norms import measure, safe_norms
from hushgrad._torch.devices import Download, upload_numbers
from hushgrad._torch.precision import full_precision, wide_dtype
from hushgrad._torch.private import add_each, copy_each

_METHODS = {GhostFactors: "ghost", Patches: "ghost", Rows: "rows"}


class Clipper(NamedTuple):
    """The arguments of `ClippedGradients` for one step, and its bound."""

    clip_factors_for: Callable[[Tensor], Tensor]
    groups: Mapping[str, int]
    resolutions: Sequence[float]
    clipping_norm: float


class ExampleGradients:
    """The losses [batch] of one pass, and each parameter's combined records. Some may come as `bundles` already."""

    def __init__(
        self,
        losses: Tensor,
        records: Mapping[str, Sequence[Factors]],
        form: Form,
        bundles: Sequence[Bundle] = (),
    ) -> None:
        self.losses, self.form, self.bundles = losses, form, bundles
        self.summed: HeldSums | None = None  # in place of records, if the pass has gone on to the sums
        with full_precision(losses.device):
            self.records = {name: combine(kept, form) for name, kept in records.items() if kept}
        for bundle in bundles:
            self.records |= bundle.apart()

    def summary(self) -> dict[str, tuple[str, int]]:
        """For each parameter that was used, the kinds of its records and their bytes."""
        if self.summed:
            return self.summed.kept
        return {name: kinds_and_bytes(kept) for name, kept in self.records.items()}


class MicroBatchGradients(NamedTuple):
    """The gradients of some examples."""

    gradients: ExampleGradients
    real: bool  # false for a filler, which only keeps this process's collectives in step
    last: bool  # of the logical batch
    rows: Sequence[int] | None = None  # those that count, if not all do; the others' losses are NaN
    indices: Sequence[int] = ()  # theirs in the dataset


def kinds_and_bytes(records: Sequence[Factors]) -> tuple[str, int]:
    kinds = " + ".join(_METHODS.get(type(record), "dense") for record in records)
    return kinds, sum(tensor.nbytes for record in records for tensor in record.tensors)


class ClippedGradients:
    """Measures `gradients`, and weights each example by its norms. Each parameter's sum can then be taken once.

    An example whose loss or gradient is not finite has the norm NaN and adds nothing to any sum. One whose norm
    would be lost to rounding is taken out of the batch and handled in float64. To learn of those the host must
    wait for the device. It does so once, after it has queued the first sums.

    Args:
        gradients: they give up their records, each of which is freed as its sum is taken.
        weigh: from norms [groups, batch] in float64, on any device, to weights of that shape.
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
        self._records, self._clip_factors_for, losses = gradients.records, clip_factors_for, gradients.losses
        self._groups = dict.fromkeys(self._records, 0) if groups is None else groups
        self._devices = {name: kept[0].tensors[0].device for name, kept in self._records.items()}
        self._products = {device: products_for(device) for device in set(self._devices.values())}
        with full_precision(losses.device):
            bundles = list(gradients.bundles) if len(resolutions) == 1 else []
            done = {name for bundle in bundles for name in bundle.sizes}
            loose = (
                {name: own for name, own in self._records.items() if name not in done}
                if done
                else self._records
            )
            bundles += bundle_small(loose, self._groups, gradients.form, self._products)
            self._bundles = {name: bundle for bundle in bundles for name in bundle.sizes}
            measured = self._measure(bundles, losses, len(resolutions))
            norms, trusted = safe_norms(measured, upload_numbers(resolutions, losses.device))
            trusted &= losses.isfinite()
            self._download = Download(torch.cat([norms, losses[None], trusted[None]]))
            weights = clip_factors_for(norms).where(trusted, 0).contiguous()
        self._weights = {device: weights.to(device).unbind() for device in self._products}
        self._bundled_sums: dict[str, Tensor] = {}
        self._settled: tuple[Tensor, Tensor] | None = None
        self._in_float64: dict[int, Tensor] = {}  # for each such example, its weights [groups, 1]

    def _measure(self, bundles: Sequence[Bundle], losses: Tensor, groups: int) -> Tensor:
        parts: dict[tuple[int, torch.device], list[Sequence[Factors]]] = defaultdict(list)
        for bundle in bundles:
            parts[bundle.group, bundle.record.values.device].append([bundle.record])
        for name, records in self._records.items():
            if name not in self._bundles:
                parts[self._groups[name], self._devices[name]].append(records)
        measured = losses.new_zeros(groups, 3, len(losses), dtype=torch.float64)
        for (group, device), own in parts.items():
            measured[group].add_(measure(own, self._products[device]).to(losses.device))
        return measured

    def settle(self) -> tuple[Tensor, Tensor]:
        """The norms [groups, batch] and the losses [batch], on the host in float64. The first call waits."""
        if self._settled is None:
            fetched = self._download.wait()
            norms, losses, trusted = fetched[:-2], fetched[-2], fetched[-1].tolist()
            for index in (index for index, is_trusted in enumerate(trusted) if not is_trusted):
                own = self._norms_alone(index, len(norms)) if losses[index].isfinite() else None
                if own is None or not own.isfinite().all():
                    norms[:, index] = torch.nan
                else:
                    norms[:, index] = own
                    self._in_float64[index] = self._clip_factors_for(norms)[:, index, None]
            self._settled = norms, losses
        return self._settled

    def _norms_alone(self, index: int, groups: int) -> Tensor:
        squared = torch.zeros(groups, dtype=torch.float64, device="cpu")
        for name, records in self._records.items():
            products = self._products[self._devices[name]]
            squared[self._groups[name]] += measure([in_float64(records, index)], products)[0, 0].cpu()
        return squared.sqrt_()

    def has_rows(self, name: str, shape: torch.Size) -> bool:
        """Whether the sum for a table of `shape` can be taken as rows."""
        records = self._records.get(name, ())
        return len(records) == 1 and isinstance(records[0], Rows) and records[0].split == shape

    def take_rows(self, name: str) -> tuple[Tensor, Tensor]:
        """A table's weighted sum as ids [n] and vectors [n, width], ids repeating."""

        def weighted(rows: Factors, weights: Tensor) -> tuple[Tensor, Tensor]:
            assert isinstance(rows, Rows)
            return rows.ids, rows.weighted(weights)

        together = weighted(self._records[name][0], self._weights[self._devices[name]][self._groups[name]])
        self.settle()
        return joined_rows([together, *(weighted(*own) for own in self._take_float64(name))])

    def add_to(self, outs: Mapping[str, Tensor], fresh: bool) -> None:
        """Add each parameter's Σᵢ weights[i]·gradient i to its flat tensor, or overwrite that if `fresh`.

        Call it under `full_precision`.
        """
        if bundled := [name for name in outs if name in self._bundles]:
            (copy_each if fresh else add_each)([outs[name] for name in bundled], self._take_bundled(bundled))
        for name, out in outs.items():
            if name not in self._records:
                if fresh:
                    out.zero_()
            elif name not in self._bundles:
                device = self._devices[name]
                weights, products = self._weights[device][self._groups[name]], self._products[device]
                for index, record in enumerate(self._records[name]):
                    record.add_to(out, weights, fresh and index == 0, products)
        self.settle()
        for name, out in outs.items():
            for record, weights in self._take_float64(name):
                record.add_to(out, weights, False, self._products[weights.device])

    def _take_bundled(self, names: Sequence[str]) -> list[Tensor]:
        for name in names:
            if name not in self._bundled_sums:
                bundle, device = self._bundles[name], self._devices[name]
                values = bundle.record.values
                total = values.new_empty(values.shape[1], dtype=wide_dtype(values.dtype))
                bundle.record.add_to(total, self._weights[device][bundle.group], True, self._products[device])
                self._bundled_sums.update(
                    zip(bundle.sizes, total.split([*bundle.sizes.values()]), strict=True)
                )
        return [self._bundled_sums.pop(name) for name in names]

    def _take_float64(self, name: str) -> Sequence[tuple[Factors, Tensor]]:
        """Free a parameter's records, and return those of the examples that were taken out, with their weights."""
        records = self._records.pop(name, None)
        if not (records and self._in_float64):
            return ()
        return [
            (record, weights[self._groups[name]].to(self._devices[name]))
            for index, weights in self._in_float64.items()
            for record in in_float64(records, index)
        ]


def in_float64(records: Sequence[Factors], index: int) -> Sequence[Factors]:
    """One example's, in a form whose norm needs no Gram sum."""
    return combine([record.example(index) for record in records], "fast")
