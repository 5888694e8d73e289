"""An Accelerate loop with one corrupt row. It does not mention Observatory:

python examples/accelerate_loop.py             # ends with a loss of nan
observatory run examples/accelerate_loop.py    # skips that update, and names the row
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
inputs = torch.randn(512, 8)
targets = inputs.sum(1, keepdim=True)
inputs[100, 3] = float("nan")

accelerator = Accelerator(gradient_accumulation_steps=2)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
loader = DataLoader(TensorDataset(inputs, targets), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for x, y in loader:
    with accelerator.accumulate(model):
        loss = torch.nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.log({"largest_weight": max(weight.abs().max() for weight in model.parameters())})

accelerator.print(f"Last loss: {loss.item():.3f}")
accelerator.end_training()
