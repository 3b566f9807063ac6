"""Scripts written for other counters, with only their imports changed."""

import torch
import torchvision

from flopmeter.compat.deepspeed import get_model_profile
from flopmeter.compat.flop_counter import FlopCounterMode
from flopmeter.compat.ptflops import get_model_complexity_info

model = torchvision.models.resnet18()
print(get_model_profile(model, (1, 3, 224, 224), print_profile=False))
print(get_model_complexity_info(model, (3, 224, 224), print_per_layer_stat=False))
with FlopCounterMode(depth=1):
    model(torch.rand(2, 3, 64, 64)).sum().backward()
