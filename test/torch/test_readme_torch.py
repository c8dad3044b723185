"""The README's PyTorch example, as it stands."""

import s3ckpt
import torch
from outside import blocks


def test_the_example_resumes_to_the_same_weights(root):
    def train(root, crash_at=None):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        steps = []

        def train_one_step():
            steps.append(names["step"])
            if names["step"] == crash_at:
                raise KeyboardInterrupt
            names["optimizer"].zero_grad()
            model(torch.full((4,), names["step"] / 1000)).square().sum().backward()
            names["optimizer"].step()
            if names["step"] + 1 == crash_at:
                names["checkpoints"].wait()

        names["train_one_step"] = train_one_step
        try:
            exec(blocks("README.md", "python")[0].replace("s3://bucket/run", root), names)
        except KeyboardInterrupt:
            assert crash_at
        return steps[0], model.weight

    train(root, crash_at=450)
    first_step, resumed = train(root)
    assert first_step == 401
    assert torch.equal(resumed, train(root + "-unbroken")[1])
    with s3ckpt.Root(root) as opened:
        assert [item.step for item in opened.list()] == [800, 900, 1000]
