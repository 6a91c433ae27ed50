"""Training off the CPU: on CUDA where there is one, and always on a stand-in that is as strict about placement."""

import contextlib

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import marl
from tests.helpers import BRIEF, weights
from tests.nn.test_pictures import watching
from tests.stage import COMINGS_AND_GOINGS, Stage

pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")  # on the stand-in, that copy is real

GAME = "marl/relay-v0"
MAY_CROSS = {"aten::copy_", "aten::_to_copy"}
INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}


class StandIn(TorchDispatchMode):
    """Gives tensors on the meta device real numbers, hidden on their storages. Numpy cannot read them."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name, storages = dict(kwargs or {}), operation._schema.name, {}
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        target = kwargs.get("device") or (given[0].device if name == "aten::copy_" else None)
        stays = any(each.is_meta for each in given) if target is None else target.type == "meta"
        if not stays and not any(each.is_meta for each in given):
            return operation(*args, **kwargs)
        placed = [args[0], *args[2:3]] if name in INDEXING else given
        if name not in MAY_CROSS and any(not each.is_meta and each.dim() for each in placed):
            raise RuntimeError(f"{name} got tensors on two devices")

        def real(tensor):
            if not tensor.is_meta:
                return tensor
            hidden = tensor.untyped_storage().hidden
            storages[hidden._cdata] = tensor.untyped_storage()
            return viewing(hidden, tensor, "cpu")

        def disguised(tensor):
            hidden = tensor.untyped_storage()
            if hidden._cdata not in storages:
                storages[hidden._cdata] = torch.UntypedStorage(hidden.nbytes(), device="meta")
                storages[hidden._cdata].hidden = hidden
            return viewing(storages[hidden._cdata], tensor, "meta")

        on_cpu = tree_map_only(torch.Tensor, real, kwargs) | (
            {"device": torch.device("cpu")} if "device" in kwargs else {}
        )
        result = operation(*tree_map_only(torch.Tensor, real, args), **on_cpu)
        if operation._schema.is_mutable and isinstance(result, torch.Tensor):
            if torch.Tag.inplace_view in operation.tags:
                args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, disguised, result) if stays else result


def viewing(storage, like, device):
    empty = torch.empty(0, dtype=like.dtype, device=device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


@pytest.fixture(params=["meta", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    with StandIn() if request.param == "meta" else contextlib.nullcontext():
        yield request.param


def test_the_stand_in_is_strict(device):
    there = torch.as_tensor(np.arange(3.0), device=device)
    there[1:].mul_(2)
    assert there.cpu().tolist() == [0, 2, 4]
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(3)
    with pytest.raises(TypeError):
        there.numpy()


class Placement(marl.Callback):
    def on_finish(self, training):
        self.devices = {training.actor.device.type}
        if replay := getattr(training.algorithm, "replay", None):
            batch = replay.sample(4, np.random.default_rng(0))
            self.devices |= {
                part.device.type for part in (batch.inputs.leaves[0], batch.inputs.history.actions, batch.actions)
            }


def awkward():
    return Stage(COMINGS_AND_GOINGS, spaces.Discrete(4), masks="info")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (GAME, {"algo": "maddpg", "twin_critics": True, "target_noise": 0.1, "n_step": 2, "history": 2}),
        (awkward, {"algo": "ddpg", "topology": "nearest:1", "drop_rate": 0.2}),
        (GAME, {"algo": "mappo", "distribution": "beta", "pooled_critic": True}),
        (GAME, {"algo": "mappo", "optimiser": "soap", "rollout_steps": 60, "minibatches": 1}),
        (awkward, {"algo": "ppo", "fragments": True, "share_parameters": False}),
        (awkward, {"algo": "maddpg", "memory": "gru", "sequence_length": 4, "reward_split": "mean"}),
        (GAME, {"algo": "ppo", "memory": "gru", "fragments": True, "rollout_steps": 14, "reward_split": 0.5}),
        (watching, {"algo": "qmix", "random_shift": 1, "sequence_length": 2, "rounds": 1, "update_ratio": 0.1}),
        (awkward, {"algo": "masac", "memory": "attention", "history": 2, "share_observations": True, "rounds": 1}),
        (watching, {"algo": "mappo", "swarm_critic": True, "topology": "nearest:1", "minibatches": 1, "rounds": 1}),
    ],
)
def test_another_device_learns_what_the_cpu_does(train, device, env, settings):
    settings, placement = BRIEF | settings | {"steps": 60}, Placement()
    there = train(env, **settings, device=device, callbacks=[placement])
    assert placement.devices == {device}
    torch.testing.assert_close(weights(there), weights(train(env, **settings)), atol=2e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["maddpg", "mappo"])
def test_a_checkpoint_crosses_devices_both_ways(train, device, algo):
    settings = BRIEF | {"algo": algo, "lr_schedule": "constant"}
    run = train(GAME, **settings | {"steps": 40})
    marl.resume(run, steps=80, device=device)
    marl.resume(run, steps=120, device="cpu")
    torch.testing.assert_close(weights(run), weights(train(GAME, **settings)), atol=2e-3, rtol=1e-3)
