import dataclasses
from types import SimpleNamespace

import pytest
import torch

from adapterkit import hosts
from adapterkit.contracts.cases import GUIDED, TALL, WIDE, Case
from adapterkit.hosts.policy import Setup, Unsupported
from adapterkit.project.discovery import find_packages
from adapterkit.reference_models.flowgrpo.objective import clipped_objective, group_advantages, kl_penalty
from tests.corpus.unirl_packages import EDIT, IMAGE, shipped, write_package
from tests.forking import in_fork, run_cli

SMALL = GUIDED.but(size=(32, 32), steps=4)


def open_policy(folder, workdir):
    packages = find_packages([folder])
    hosts.preload(packages, "cpu")
    return hosts.open_policy(Setup(packages[0], workdir))


def inputs(policy, case):
    return case.rows(policy.model.recipe), case.sampling(policy.model.recipe)


def test_a_sample_depends_on_its_own_row_and_seed_alone(tmp_path):
    """The two images have equally many tokens, so only the layout keeps their positions apart."""

    def gap():
        policy = open_policy(write_package(tmp_path, EDIT), tmp_path)
        ([wide], sampling), ([tall], _) = (inputs(policy, SMALL.but(image_size=size)) for size in (WIDE, TALL))
        together, alone = policy.roll_out([wide, tall], [5, 6], sampling), policy.roll_out([tall], [6], sampling)
        return (together.latents[1] - alone.latents[0]).abs().max().item()

    assert in_fork(gap) < 1e-4


def test_what_unirl_cannot_express_is_refused(tmp_path):
    def check():
        policy = open_policy(write_package(tmp_path, EDIT), tmp_path)
        refusals = {
            "negative prompt": Case(negative_words=2),
            "one condition image": Case(images=2),
            "does not fit": Case(window=(2, 1, 3)),
        }
        for message, case in refusals.items():
            rows, sampling = inputs(policy, case)
            with pytest.raises(Unsupported, match=message):
                policy.roll_out(rows, [0], sampling)
        with pytest.raises(Unsupported, match="alpha"):
            policy.add_lora(4, 0.5, ["to_q"])

    in_fork(check)


def test_the_objective_and_its_gradient_are_those_of_unirls_flowgrpo(tmp_path):
    clip_range, kl_weight = 2e-3, 0.3

    def check():
        from unirl.algorithms.flowgrpo import FlowGRPO
        from unirl.train.lora import adapters_disabled

        policy = open_policy(write_package(tmp_path, IMAGE), tmp_path)
        policy.add_lora(4, 8, policy.model.recipe.lora_targets)
        rows, sampling = inputs(policy, SMALL)
        rollout = policy.roll_out(rows * 4, range(4), sampling)
        # Away from the policy that sampled, some ratios are clipped and the KL term is not 0.
        weights, generator = [each for each in policy.module.parameters() if each.requires_grad], torch.Generator()
        for weight in weights:
            weight.data += 0.02 * torch.randn(weight.shape, generator=generator.manual_seed(weight.numel()))
        rewards = torch.tensor([0.1, 0.9, 0.4, 0.3])

        losses, advantages = [], group_advantages(rewards[None])[0]
        for column, old in enumerate(rollout.log_probs.T):
            with torch.no_grad(), adapters_disabled(policy.module):
                reference = policy.replay(rollout, column)
            new = policy.replay(rollout, column)
            objective = clipped_objective(new.log_prob, old, advantages, clip_range)
            losses.append(objective + kl_weight * kl_penalty(new.mean, reference.mean, new.std))
        loss = torch.cat(losses).mean()
        ours = torch.autograd.grad(loss, weights, materialize_grads=True)

        group = [f"prompt/{index}" for index in range(4)]
        part = dataclasses.replace(rollout.payload, sample_ids=group, rewards=rewards).compute_advantages()
        theirs = FlowGRPO(
            pipeline=policy.runtime.pipeline,
            params=policy.params(sampling),
            conditions_cls=policy.runtime.classes.conditions,
            clip_range=clip_range,
            beta=kl_weight,
            backend=SimpleNamespace(model=policy.module),
        ).compute_loss_and_backward(
            conditions=part.conditions,
            segment=part.segment,
            advantages=part.advantages,
            training_progress=0,
            loss_scale=1,
        )
        assert 0 < theirs.metrics["clip_fraction"] < 1
        assert theirs.metrics["kl_ref_mean"] > 1e-4
        assert loss.item() == pytest.approx(theirs.loss, abs=1e-6)
        for weight, gradient in zip(weights, ours, strict=True):
            their_gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            torch.testing.assert_close(gradient, their_gradient, rtol=1e-4, atol=1e-7)

    in_fork(check)


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize(
    "family",
    [
        EDIT,
        *(pytest.param(each, marks=pytest.mark.full) for each in (IMAGE, "FluxPipeline", "StableDiffusion3Pipeline")),
    ],
)
def test_both_hosts_give_one_noise_free_trajectory(family, tmp_path):
    assert run_cli("new", "MyPipeline", "--like", family, "--out", tmp_path / "verl").code == 0
    unirl_package = write_package(tmp_path, family)

    def check():
        verl, unirl = open_policy(tmp_path / "verl", tmp_path), open_policy(unirl_package, tmp_path)
        rows, sampling = inputs(verl, GUIDED.but(size=(32, 64), steps=4, noise_level=0.0, logprobs=False))
        expected = verl.roll_out(rows, [0], sampling)
        request = unirl.request(rows, unirl.params(sampling))
        from unirl.types.segments.latent import LatentSegment

        request.parts[-1].segment = LatentSegment(initial_latents=expected.latents[:, 0])
        part = unirl.runtime.generate(request, seed=0).parts[-1]
        torch.testing.assert_close(part.segment.latents[:, :-1], expected.latents, rtol=0, atol=1e-4)
        pixels = part.primitives["image"].to_dense() * 255
        torch.testing.assert_close(pixels, expected.media.float(), rtol=0, atol=1)

    in_fork(check)


def test_each_of_unirls_own_packages_finds_its_family():
    def families():
        from adapterkit.hosts.unirl.classes import import_package
        from adapterkit.hosts.unirl.family import find_family

        names = ("sd3", "qwen_image", "qwen_image_edit_plus", "flux2_klein", "z_image", "hunyuan_video15")
        return [find_family(import_package(package)) for package in find_packages(list(map(shipped, names)))]

    assert in_fork(families) == [
        "StableDiffusion3Pipeline",
        IMAGE,
        EDIT,
        "Flux2KleinPipeline-edit",
        "ZImagePipeline",
        None,
    ]
