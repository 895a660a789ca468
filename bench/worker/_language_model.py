"""A small transformer that predicts the next character of Python's standard library."""

import sysconfig
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

_ALPHABET, _CONTEXT, _WIDTH, _HEADS, _LAYERS = 128, 32, 64, 4, 2
_BATCH = 8  # sequences, for each rank
_RATE, _WARM_UP = 0.01, 0.05  # AdamW's highest rate, and the share of the steps that rise to it
_EVALUATED_SEQUENCES = 2048
# Of every ten files, by name. The settings were chosen on "tuning", and never on "held out".
_SPLITS = {"held out": [0], "tuning": [1], "training": range(2, 10)}


def read_text(split: str) -> Any:
    """That split of the public modules that are single files, with one character to a byte."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = b"".join(x.read_bytes() for i, x in enumerate(files) if i % 10 in _SPLITS[split])
    if len(text) < _EVALUATED_SEQUENCES * _CONTEXT:
        raise FileNotFoundError("this Python has no source of its standard library to train on")
    return torch.from_numpy(np.frombuffer(text, np.uint8).clip(max=_ALPHABET - 1))


class _Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(_ALPHABET, _WIDTH)
        self.places = nn.Parameter(torch.randn(_CONTEXT, _WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, _HEADS, 4 * _WIDTH, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(_LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _ALPHABET))
        self._mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)

    def forward(self, text: Any, starts: Any) -> Any:
        """The mean loss, in nats for each character, on the sequences that begin at `starts`."""
        sequences = text[starts[:, None] + torch.arange(_CONTEXT + 1)].long()
        x = self.characters(sequences[:, :-1]) + self.places
        for layer in self.layers:
            x = layer(x, self._mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), sequences[:, 1:].flatten())


class LanguageTrainer:
    """One rank's model and optimizer. Every instance for a rank draws the same batches."""

    tokens_per_step = _BATCH * _CONTEXT

    def __init__(self, rank: int, steps: int) -> None:
        torch.manual_seed(0)
        self.model = _Transformer()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), _RATE, (0.9, 0.99), fused=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
        )
        self._text, self._random = read_text("training"), torch.Generator().manual_seed(1 + rank)

    def step(self) -> None:
        starts = torch.randint(len(self._text) - _CONTEXT, (_BATCH,), generator=self._random)
        self.optimizer.zero_grad()
        self.model(self._text, starts).backward()
        self.optimizer.step()
        self._schedule.step()

    def loss_on(self, text: Any, rank: int = 0, size: int = 1) -> float:
        """The loss on a rank's share of sequences that are spread evenly over `text`."""
        starts = torch.linspace(0, len(text) - _CONTEXT - 1, _EVALUATED_SEQUENCES).long()
        with torch.no_grad():
            return float(self.model(text, starts[rank::size]))
