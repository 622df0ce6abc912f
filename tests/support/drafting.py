"""EAGLE-3 as a server runs it, one position at a time, from the stored weights alone."""

import torch
from torch.nn.functional import silu


class PlainDraft:
    def __init__(self, weights, config):
        self.weights, self.config = weights, config
        self.ids = weights["d2t"] + torch.arange(len(weights["d2t"]))

    def linear(self, name, x):
        return self.weights[f"{name}.weight"] @ x

    def norm(self, name, x):
        return self.weights[f"{name}.weight"] * x / (x.square().mean() + self.config["rms_norm_eps"]).sqrt()

    def turned(self, x, position):
        half = self.config["head_dim"] // 2
        angles = position / self.config["rope_theta"] ** (torch.arange(half) / half)
        turned = torch.complex(*x.view(-1, 2, half).unbind(1)) * torch.polar(torch.ones(half), angles)
        return torch.cat([turned.real, turned.imag], dim=1)

    def position(self, embedding, hidden, cache):
        """Returns the output and the longer cache. The position is the cache's length."""
        x = torch.cat([self.norm("midlayer.input_layernorm", embedding), self.norm("midlayer.hidden_norm", hidden)])
        q, k, v = (self.linear(f"midlayer.self_attn.{name}_proj", x) for name in "qkv")
        q, k = self.turned(q, len(cache)), self.turned(k, len(cache))
        cache = [*cache, (k, v.view_as(k))]
        keys, values = (
            torch.stack(part).repeat_interleave(len(q) // len(k), dim=1) for part in zip(*cache, strict=True)
        )
        shares = ((keys * q).sum(-1) / q.shape[1] ** 0.5).softmax(0)
        hidden = hidden + self.linear("midlayer.self_attn.o_proj", (shares[..., None] * values).sum(0).flatten())
        x = self.norm("midlayer.post_attention_layernorm", hidden)
        inner = silu(self.linear("midlayer.mlp.gate_proj", x)) * self.linear("midlayer.mlp.up_proj", x)
        return hidden + self.linear("midlayer.mlp.down_proj", inner), cache

    def logits(self, features, embeddings, steps):
        """For position t and step k, the logits for token t + k + 2, given the true tokens before it."""
        found, cache = {}, []
        for t in range(len(embeddings) - 1):
            hidden, cache = self.position(embeddings[t + 1], self.linear("fc", features[t]), cache)
            own = cache
            for k in range(min(steps, len(embeddings) - 1 - t)):
                if k:
                    hidden, own = self.position(embeddings[t + 1 + k], hidden, own)
                found[t, k] = self.linear("lm_head", self.norm("norm", hidden))
        return found

    def metrics(self, target, examples, steps):
        """The summed loss, and for each step a list of whether each label was guessed."""
        loss, hits = 0.0, [[] for _ in range(steps)]
        for example in examples:
            with torch.no_grad():
                output = target(torch.from_numpy(example.tokens)[None], output_hidden_states=True, use_cache=False)
            states = [state[0] for state in output.hidden_states]  # numbered as vLLM numbers them
            features = torch.cat([states[i] for i in self.config["eagle_aux_hidden_state_layer_ids"]], dim=1)
            for (t, k), logits in self.logits(features, states[0], steps).items():
                if t + k + 2 < len(example.tokens) and example.loss_mask[t + k + 2]:
                    wanted = output.logits[0, t + k + 1]
                    hits[k].append(bool(self.ids[logits.argmax()] == wanted.argmax()))
                    if self.weights["t2d"][wanted.argmax()]:
                        loss = loss - 0.8**k * (wanted[self.weights["t2d"]].softmax(0) * logits.log_softmax(0)).sum()
        return loss, hits
