"""The models that a task runs before a step, split over the ranks as the one that trains is."""

import torch

from shardtrain.core.batches.batch import GlobalBatch, MicroBatch
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.data.examples import Example
from shardtrain.data.sample.loader import Loader
from shardtrain.run import builders
from shardtrain.run.other_models import request_for
from shardtrain.run.request import Request
from shardtrain.tasks.models import Anchored, Models, Rollout, T
from shardtrain.training.forward import Forward
from shardtrain.training.reference import Reference
from shardtrain.training.rollouts import Sampler
from shardtrain.training.sharding import freeze


class ShardedModels(Models):
    policy: Forward

    def __init__(self, request: Request, policy: Forward, loader: Loader) -> None:
        self.policy, self._request, self._loader = policy, request, loader
        self._frozen: dict[str | None, Forward] = {}
        self.reference = Reference(request, policy, self._load)
        self.generation, self.sampling = request.config.generation, Sampler(request, policy)

    def frozen(self, name: str | None = None) -> Forward:
        if name not in self._frozen:
            self._frozen[name] = self._load(name)
        return self._frozen[name]

    def gathered(self, items: list[T]) -> list[T]:
        mesh = self.policy.mesh
        return [item for some in mesh.data.all_gather_objects(items)[:: mesh.context.size] for item in some]

    def micro_batch(self, examples: list[Example]) -> MicroBatch:
        return self._loader.micro_batch_of(examples)

    def rollouts(self, step: GlobalBatch, group_size: int) -> list[Rollout]:
        questions = self.gathered([each for micro in step.micro_batches for each in micro.questions])
        return self.sampling.rollouts(dict(sorted(questions)), group_size, trains=step.is_training)

    def dealt(self, examples: list[Example], first: int) -> list[MicroBatch]:
        return self._loader.dealt(examples, first)

    def reference_scores(self, task: Anchored, batch: list[MicroBatch]) -> list[torch.Tensor]:
        return self.reference.scores(task, batch)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        mesh = self.policy.mesh
        # The context ranks have the same samples.
        own = values.to(self.policy.device, torch.float64) * (mesh.context.rank == 0)
        return mesh.data.all_reduce(own).cpu()

    def prepared(self, step: GlobalBatch) -> GlobalBatch:
        """A training step's batch after the task's work on it."""
        if not self.policy.objective.works_before_step:
            return step
        batch = self.policy.objective.before_step(step, self)
        return self._counted(step._replace(micro_batches=batch))

    def for_validation(self, batch: list[MicroBatch]) -> list[MicroBatch]:
        if not self.policy.objective.works_before_step:
            return batch
        return self.policy.objective.before_step(self._counted(GlobalBatch(batch, 0, 0, 0, False)), self)

    def _counted(self, step: GlobalBatch) -> GlobalBatch:
        own = torch.tensor([(micro.num_targets, micro.num_records) for micro in step.micro_batches])
        num_targets, num_records = map(int, self.total(own.sum(0)))
        return step._replace(num_targets=num_targets, num_records=num_records)

    def _load(self, name: str | None) -> Forward:
        request, policy = request_for(self._request, name), self.policy
        with activity(f"Loading {name or 'the first weights'}"):
            plain, weights = builders.build_model(request)
            if self._loader.batching.marks_documents:
                if not request.model.can_isolate():
                    raise Refusal(f"{name} cannot keep the records of a row apart. Set data.pad=true.")
                request.model.isolate(plain)
            frozen = freeze(request, plain, weights, policy.mesh, policy.device)
        return Forward(frozen.model, policy.objective, frozen.store, request.config.seed, policy.heartbeat)
