import pytest

from shardtrain import LossScaler


@pytest.mark.parametrize(
    ("options", "overflows", "scales"),
    [
        ({"growth_interval": 2}, "..x...", [8, 16, 8, 8, 16, 16]),
        ({"growth_interval": 1, "max_scale": 16}, "...", [16, 16, 16]),
        ({"min_scale": 3}, "xxx", [4, 3, 3]),
        ({"hysteresis": 1}, "x.xxx", [8, 8, 8, 4, 2]),
    ],
)
def test_the_scale_follows_the_rules(options, overflows, scales):
    scaler = LossScaler(init_scale=8, **options)
    assert [scaler.update(mark == "x") or scaler.scale for mark in overflows] == scales


def test_limits_that_contradict_each_other_are_refused():
    with pytest.raises(ValueError, match="min_scale"):
        LossScaler(init_scale=2, min_scale=4)
