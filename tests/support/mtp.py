"""Adds a random MTP head to a hybrid checkpoint, and computes its reference logits.

transformers does not implement the head. As in vLLM, it is two norms and a projection, followed by
a model with one attention layer. That model and the norms are transformers' own.
"""

import copy

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.hybrid import randomize_hybrid
from tests.support.models import load_reference_model


class ReferenceMtpHead(torch.nn.Module):
    def __init__(self, target_config):
        super().__init__()
        self.config = config = copy.deepcopy(target_config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        config.mlp_only_layers = []
        self.model = transformers.AutoModel.from_config(config, dtype=torch.float32)
        self.embedding_norm, self.hidden_norm = (copy.deepcopy(self.model.norm) for _ in range(2))
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def forward(self, embeddings, hidden_states):
        inputs = torch.cat([self.embedding_norm(embeddings), self.hidden_norm(hidden_states)], -1)
        return self.model(inputs_embeds=self.fc(inputs), use_cache=False).last_hidden_state

    def get_checkpoint_tensors(self):
        """The experts are stacked, as in Qwen3.5's own layers."""
        names = {"embedding_norm": "pre_fc_norm_embedding", "hidden_norm": "pre_fc_norm_hidden"}
        tensors = {}
        for name, tensor in self.state_dict().items():
            module, dot, rest = name.removeprefix("model.").partition(".")
            if module != "embed_tokens":
                tensors[f"mtp.{names.get(module, module)}{dot}{rest}"] = tensor.bfloat16()
        return tensors


def add_random_mtp_head(directory):
    """Return the head, and a function from (tokens, the drafts among them) to its logits."""
    target = load_reference_model(directory)
    head = randomize_hybrid(ReferenceMtpHead(target.config)).bfloat16().float().eval()
    path = directory / "model.safetensors"
    save_file(load_file(path) | head.get_checkpoint_tensors(), path, {"format": "pt"})

    @torch.no_grad()
    def compute_logits(tokens, draft_count):
        embeddings = target.model.embed_tokens(torch.tensor([tokens[1:]]))
        known_tokens = torch.tensor([tokens[: len(tokens) - draft_count - 1]])
        hidden_states = target.model(known_tokens, use_cache=False).last_hidden_state
        for _ in range(draft_count + 1):
            outputs = head(embeddings[:, : hidden_states.shape[1]], hidden_states)
            hidden_states = torch.cat([hidden_states, outputs[:, -1:]], 1)
        return target.lm_head(outputs[0, -1]).numpy()

    return head, compute_logits
