"""Sites that are not columns of an activation, but are computed from those."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gps_metrics.data.directions import Direction
from gps_metrics.data.features import Feature
from gps_metrics.data.sites import InSite
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.request import Transform
from gps_metrics.engine.saes.autoencoders import Sae


class Coordinates(Protocol):
    """`host` has the activations of the site that they are in, as [token, feature]."""

    def of(self, host: Tensor) -> Tensor:
        """[token, coordinate], in float32."""

    def edited(self, host: Tensor, values: Tensor | Transform, adds: bool) -> Tensor:
        """The host, once the coordinates have those values or have had them added."""

    def gradient(self, host: Tensor, of_host: Tensor) -> Tensor:
        """A gradient by the coordinates, given that by the host."""


@dataclass(frozen=True, eq=False)
class Subspace:
    """The components along a `basis` of orthonormal rows."""

    basis: Tensor

    def of(self, host: Tensor) -> Tensor:
        return host.float() @ to_device(self.basis, host.device).T

    def edited(self, host: Tensor, values: Tensor | Transform, adds: bool) -> Tensor:
        basis, rest = to_device(self.basis, host.device), host.float()
        values = values(self.of(host)) if callable(values) else values
        if not adds:
            # A basis of the whole site leaves nothing, not even rounding for a norm to scale up.
            is_whole = len(basis) == host.shape[1]
            rest = torch.zeros_like(rest) if is_whole else rest - self.of(host) @ basis
        return rest + to_device(values, host.device).float() @ basis

    def gradient(self, host: Tensor, of_host: Tensor) -> Tensor:
        return self.of(of_host)


@dataclass(frozen=True, eq=False)
class SaeFeatures:
    """Those `columns` of what an SAE encodes."""

    sae: Sae
    columns: slice

    def of(self, host: Tensor) -> Tensor:
        return self.sae.encode(host)[:, self.columns]

    def edited(self, host: Tensor, values: Tensor | Transform, adds: bool) -> Tensor:
        old = self.sae.encode(host)
        present, new = old[:, self.columns], old.clone()
        values = to_device(values(present) if callable(values) else values, old.device).float()
        new[:, self.columns] = present + values if adds else values
        return host.float() + self.sae.decoded_change(host, old, new)

    @torch.enable_grad()
    def gradient(self, host: Tensor, of_host: Tensor) -> Tensor:
        old = self.sae.encode(host).detach()
        new = old.clone().requires_grad_()
        (of_all,) = torch.autograd.grad(self.sae.decoded_change(host, old, new), new, of_host)
        return of_all[:, self.columns]


def coordinates_of(site: InSite) -> Coordinates:
    """How a direction or a feature is computed from its host, and written back."""
    if isinstance(site, Direction):
        return Subspace(orthonormal(site.vectors))
    assert isinstance(site, Feature)
    return SaeFeatures(site.sae, site.columns)


@torch.inference_mode(False)
def orthonormal(vectors: Sequence[Sequence[float]] | Tensor) -> Tensor:
    """Rows that span what the vectors span: of each in turn, the part that those before it lack."""
    units = torch.nn.functional.normalize(torch.as_tensor(vectors, dtype=torch.double), dim=1)
    basis, rank = torch.empty_like(units), 0
    for unit in units:
        new_part = unit - basis[:rank] @ unit @ basis[:rank]
        if new_part.norm() > 1e-6:
            basis[rank], rank = new_part / new_part.norm(), rank + 1
    return basis[:rank].float()
