"""A whole step, with its optimizer, captured once as a CUDA graph and replayed for each batch."""

import torch
import workload
from stopwatch import Stopwatch
from workload import is_due

EAGER_STEPS = 3

parser = workload.parser(__doc__)
parser.add_argument("--eager", type=int, default=0, help="never captures")
options = parser.parse_args()

with torch.device("cuda"):
    model = workload.Gpt(options)
    inputs = torch.zeros(options.batch, workload.SEQUENCE, dtype=torch.int64)
optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
validation = workload.evaluation_loader(options)
side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()


def train():
    optimizer.zero_grad()
    loss = model(inputs)
    loss.backward()
    optimizer.step()
    return loss.detach()


stopwatch = Stopwatch()
for step, tokens in zip(range(1, options.steps + 1), workload.training_loader(options)):
    inputs.copy_(tokens, non_blocking=True)
    if options.eager:
        loss = train()
    elif step <= EAGER_STEPS:
        # PyTorch asks for a few steps on a side stream before a capture.
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loss = train()
        torch.cuda.current_stream().wait_stream(side)
    else:
        if step == EAGER_STEPS + 1:
            # The loader's pinning thread goes on calling CUDA meanwhile.
            with stopwatch.span("capture"), torch.cuda.graph(graph, capture_error_mode="thread_local"):
                loss = train()
        graph.replay()
    stopwatch.end_step()
    if is_due(step, options.log_every):
        loss.item()
    if is_due(step, options.evaluate_every):
        with stopwatch.span("eval"):
            workload.evaluate(model, validation)
    if is_due(step, options.save_every):
        with stopwatch.span("checkpoint"):
            torch.save([model.state_dict(), optimizer.state_dict()], f"checkpoint-{step}.pt")
stopwatch.finish()
