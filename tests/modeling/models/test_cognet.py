import torch
import torch.nn.functional as F

from lmkiln.modeling.models import build_model
from lmkiln.modeling.models.cognet import Block
from lmkiln.recipes.model import CogNetConfig


def test_the_size_for_tests():
    assert build_model(CogNetConfig().resolved(136)).parameter_counts().total == 187_776


def test_a_block_equals_its_equations_written_out_channel_by_channel():
    torch.manual_seed(0)
    block = Block(
        CogNetConfig(width=12, channels=3, channel_width=4, ffn_width=10, key_width=6, memory_slots=(2, 3, 4))
    )
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    router, memory, own, given = block.router, block.memory, block.router.channels, torch.randn(7, 12)

    def rms(x, gain):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * gain

    def gated(x, up, out, gain):
        a, b = (x @ up.T).chunk(2, -1)
        return x + rms((F.silu(a) * b) @ out.T, gain)

    x = given
    means = torch.stack([(x @ router.key.T)[: t + 1].mean(0) for t in range(7)])
    shares, joined = (x @ router.query.T * means).softmax(-1), []
    for i, u in enumerate((x @ router.split.T).chunk(3, -1)):
        u, mine = u * shares[:, i : i + 1], slice(4 * i, 4 * i + 4)
        convolved = F.conv1d(F.pad(u.T, (2, 0)), own.taps[i][:, None], own.tap_bias[mine], groups=4).T
        y = u + rms(convolved @ own.point[i].T + own.point_bias[mine], own.point_gain[mine])
        joined.append(gated(y, own.up[i], own.out[i], own.out_gain[mine]))
    x = x + rms(torch.cat(joined, -1) @ router.join.T, router.norm.gain)

    tiers = zip(memory.keys.split([2, 3, 4]), memory.values.split([2, 3, 4]), strict=True)
    recalled = [(x @ memory.probe.T @ keys.T / 6**0.5).softmax(-1) @ values for keys, values in tiers]
    gate = (torch.cat(recalled, -1) @ memory.gate.T).softmax(-1)
    mixed = x @ memory.direct.T + sum(gate[:, j : j + 1] * recalled[j] for j in range(3))
    x = x + rms(mixed @ memory.out.T, memory.norm.gain)

    once = gated(x, block.first.ffn.up, block.first.ffn.out, block.first.norm.gain)
    twice = gated(once, block.second.ffn.up, block.second.ffn.out, block.second.norm.gain)
    early = (once @ block.halt.T).sigmoid().clamp(0.1, 0.9)
    x = rms(early * once + (1 - early) * twice, block.halt_norm.gain)

    z = (x @ block.bind[:6].T) * (x @ block.bind[6:].T)
    x = x + rms((z + F.pad(z, (0, 0, 1, -1))) @ block.unbind.T, block.bind_norm.gain)
    torch.testing.assert_close(block(given[None])[0][0], rms(x, block.norm.gain), atol=1e-4, rtol=1e-4)
