"""A loss of your own: focal loss, which weighs a token the less, the surer the model is of it.

stagelm fit --config lora --model focal.FocalLM --model.base NAME --data.train FILE
stagelm fit --config tiny --model focal.FocalTinyLM --data.train FILE
"""

from stagelm.batch import Batch
from stagelm.lightning_modules import LoraLM, Outcome, TinyLM


class FocalLM(LoraLM):
    is_additive = True  # no example's loss depends on another, so a large batch may be computed in parts

    def forward(self, batch: Batch) -> Outcome:
        log_probs = self.log_probs(batch)  # [labels]: the loss-bearing tokens, example after example
        return Outcome(loss=-((1 - log_probs.exp()) ** 2 * log_probs).sum(), count=len(log_probs))


class FocalTinyLM(TinyLM):
    def forward(self, batch: Batch) -> Outcome:
        log_probs = self.log_probs(batch)
        loss = -((1 - log_probs.exp()) ** 2 * log_probs).sum()
        return Outcome(loss=loss, count=len(log_probs), sums={"cross_entropy": -log_probs.sum()})  # a second curve
