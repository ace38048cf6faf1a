"""What a model is trained to do, one file a task. They import torch only in the methods that a rank calls."""

from shardtrain.tasks.base import BuiltInTask
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.classification import Classification
from shardtrain.tasks.distill import Distill
from shardtrain.tasks.dpo import DPO
from shardtrain.tasks.grpo import GRPO
from shardtrain.tasks.kto import KTO
from shardtrain.tasks.masked_lm import MaskedLM
from shardtrain.tasks.model_loss import ModelLoss
from shardtrain.tasks.multi_label import MultiLabel
from shardtrain.tasks.orpo import ORPO
from shardtrain.tasks.reward import Reward
from shardtrain.tasks.simpo import SimPO
from shardtrain.tasks.token_classification import TokenClassification

_FIRST_OF_EACH_HEAD = CausalLM, MaskedLM, Classification, MultiLabel, TokenClassification, Reward
_BUILT_IN = *_FIRST_OF_EACH_HEAD, ModelLoss, DPO, SimPO, ORPO, KTO, Distill, GRPO

TASKS: dict[str, type[BuiltInTask]] = {task.target(): task for task in _BUILT_IN}
"""By `objective._target_`."""
BY_HEAD = {str(task.head): task for task in _FIRST_OF_EACH_HEAD}
"""The task that reads the data for a user's Objective, by the head that the objective names."""
