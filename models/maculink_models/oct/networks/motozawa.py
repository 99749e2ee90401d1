"""The 18-layer network of the paper's Table 1.

It follows the prose where that and the table differ: every convolution has batch normalisation
and a ReLU, and no ReLU precedes the softmax, where it could leave both classes without a gradient.
"""

from torch import Tensor, nn

from maculink_models.oct.motozawa_crops import CASCADE_STAGES

_BLOCKS = ((32, 32), (64, 64), (64, 64), (128,), (128,), (256,))


class MotozawaNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels = 3
        for block in _BLOCKS:
            for width in block:
                convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
                layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
                channels = width
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers[:-1])
        self.hidden = nn.Linear(channels, 256)
        self.dropout = nn.Dropout(0.2)
        self.classes = nn.Linear(256, 2)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Return each grey crop's logit and its class activation map.

        The softmax of two classes is the sigmoid of their difference. The map's weights are that
        difference's gradient at the pooled features, which the hidden layer gives in closed form.
        """
        features = self.features(crops.expand(-1, 3, -1, -1) / 255)
        hidden = self.hidden(features.mean(dim=(2, 3))).relu()
        classes = self.classes(self.dropout(hidden))
        contrast = self.classes.weight[1] - self.classes.weight[0]
        weights = (contrast * (hidden > 0)) @ self.hidden.weight
        return classes[:, 1] - classes[:, 0], (features * weights[:, :, None, None]).sum(dim=1)


def build_cascade() -> nn.ModuleDict:
    """Return one untrained network for each stage of the cascade."""
    return nn.ModuleDict({name: MotozawaNetwork() for name in CASCADE_STAGES})
