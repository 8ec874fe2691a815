"""Train an EAGLE-3 head or an MTP module with the training-time test (lesson 16)."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import dropout

from specdec_lab.heads.eagle3 import Eagle3Network
from specdec_lab.heads.mtp import MtpNetwork
from specdec_lab.heads.runner import VocabularyHead
from specdec_lab.heads.sequential import SequentialNetwork
from specdec_lab.models.base import Model
from specdec_lab.tools.train.corpus import TrainingText
from specdec_lab.tools.train.fit_heads import HeadTask, LmHead, sample_of
from specdec_lab.tools.train.initialise import Sample, initialise_eagle3, initialise_mtp
from specdec_lab.tools.train.unroll import unroll

DROPOUT = 0.1  # of the target's states


class SequentialTask(HeadTask):
    """A text's states are those that EAGLE-3 fuses, and then the last, which MTP reads."""

    network: SequentialNetwork
    steps = 3  # draft positions
    learning_rate = 5e-4
    regression_weight = 10.0  # as in EAGLE. The EAGLE-3 paper drops it, and has far more text.

    def __init__(
        self,
        target: Model,
        network_class: type[Eagle3Network | MtpNetwork],
        texts: Sequence[TrainingText],
    ) -> None:
        super().__init__(target, lambda _: network_class.for_target(target), texts)
        self.network.cpu()  # not every device can solve equations
        with torch.no_grad():
            self.initialise([self.sample(text, self.inputs(text)) for text in sample_of(texts)])
        self.network.to(target.device)

    @abstractmethod
    def initialise(self, samples: list[Sample]) -> None: ...

    @abstractmethod
    def inputs(self, text: TrainingText) -> Tensor:
        """The states (tokens, layers × hidden) that the network reads."""

    def predict_states(self, text: TrainingText) -> list[Tensor]:
        embedded = self.target.embed(text.tokens.tolist())
        states = dropout(self.inputs(text), DROPOUT, self.network.training)
        first_answer_token = len(text.tokens) - text.answer_length + 1
        predictions = unroll(self.network, embedded, states, first_answer_token, self.steps)
        return [predicted.float() for predicted in predictions]

    def loss(self, batch: Sequence[TrainingText]) -> Tensor:
        with self.autocast():
            return super().loss(batch)

    def lm_head(self) -> LmHead:
        head = VocabularyHead(self.target, self.network.shortlist, own=None)
        return lambda states, text: head(states)


class Eagle3Task(SequentialTask):
    network: Eagle3Network

    def __init__(self, target: Model, texts: Sequence[TrainingText]) -> None:
        super().__init__(target, Eagle3Network, texts)

    def initialise(self, samples: list[Sample]) -> None:
        initialise_eagle3(self.network, samples, self.head.cpu()[self.network.shortlist].float())

    def inputs(self, text: TrainingText) -> Tensor:
        return self.states(text)[:, : -self.network.width]


class MtpTask(SequentialTask):
    network: MtpNetwork

    def __init__(self, target: Model, texts: Sequence[TrainingText]) -> None:
        super().__init__(target, MtpNetwork, texts)

    def initialise(self, samples: list[Sample]) -> None:
        initialise_mtp(self.network, samples)

    def inputs(self, text: TrainingText) -> Tensor:
        return self.states(text)[:, -self.network.width :]
