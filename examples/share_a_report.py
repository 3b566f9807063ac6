"""A page, a table and a plot, written to the current folder, and what a change costs."""

import torch
import torchvision

import flopmeter as fm

image = torch.empty(1, 3, 224, 224, device="meta")
with torch.device("meta"):
    before, after = (fm.count(torchvision.models.resnet18(num_classes=n).eval(), image) for n in (1000, 21_000))

before.to_html("resnet18.html", on="h100")
before.plot_roofline("resnet18.svg", on="h100")
print(before.to_latex(depth=1))
print(fm.diff(before, after))
