"""One request's access to a replica, bound to the tenant and the adapter of its lease."""

from dataclasses import dataclass
from typing import Any

from tiercel._engine import Sampling
from tiercel.node.loaded_model import LoadedModel
from tiercel.node.replica import OutputListener, Replica


@dataclass
class ReplicaHandle:
    replica: Replica
    tenant: int
    adapter: str

    @property
    def model(self) -> LoadedModel:
        return self.replica.model

    def reserve_slots(self, count: int) -> None:
        self.replica.reserve_slots(self.tenant, count)

    def release_slots(self, count: int) -> None:
        self.replica.release_slots(self.tenant, count)

    def submit_generation(
        self,
        listener: OutputListener,
        prompt: list[int],
        max_tokens: int,
        sampling: Sampling,
        **options: Any,
    ) -> int:
        """Return the new sequence's id. `options` are passed to the engine."""
        submit = self.model.engine.submit_request
        options |= self._get_lease_options()
        return self.replica.start_sequence(
            listener,
            lambda sequence_id: submit(sequence_id, prompt, max_tokens, sampling, **options),
        )

    def submit_pooling(self, listener: OutputListener, tokens: list[int], **options: Any) -> int:
        """Return the new sequence's id. `options` are passed to the engine."""
        submit, pooling = self.model.engine.submit_pooling_request, self.model.pooler.pooling
        options |= self._get_lease_options()
        return self.replica.start_sequence(
            listener, lambda sequence_id: submit(sequence_id, tokens, pooling, **options)
        )

    def cancel_sequence(self, sequence_id: int) -> None:
        self.replica.cancel_sequence(sequence_id)

    def _get_lease_options(self) -> dict[str, Any]:
        return {"tenant": self.tenant, "adapter": self.model.adapters[self.adapter]}
