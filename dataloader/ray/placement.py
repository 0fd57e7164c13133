"""Whether a cluster can hold the workers' actors."""

from dataclasses import dataclass
from typing import Any

import ray

from dataloader.errors import WorkerError


@dataclass(frozen=True)
class Placement:
    demand: dict[str, float]
    autoscaling: bool
    timeout: float

    def _room(self) -> float:
        """How many actors the live nodes could hold if they had nothing else to do."""
        wanted = [(name, amount) for name, amount in self.demand.items() if amount]
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        fits = ([(has.get(name, 0) + 1e-9) // amount for name, amount in wanted] for has in nodes)
        return sum(min(counts, default=float("inf")) for counts in fits)

    def check(self, count: int) -> None:
        if not self.autoscaling and (room := self._room()) < count:
            raise self.refusal(f"The cluster has room for {room:.0f} of the {count} workers")

    def refusal(self, what: str) -> WorkerError:
        wanted = {name: amount for name, amount in self.demand.items() if amount}
        return WorkerError(
            f"{what}: each needs {wanted}, and the cluster has {ray.cluster_resources()}. "
            "Lower num_workers, ask for less in RayOptions, or add nodes."
        )

    def actor_options(self, *, replacing: bool) -> dict[str, Any]:
        custom = dict(self.demand)
        cpus, gpus = custom.pop("CPU"), custom.pop("GPU")
        # After the loss of a node, a crowded epoch is better than a failed one.
        return {"num_cpus": 0 if replacing else cpus, "num_gpus": gpus, "resources": custom}
