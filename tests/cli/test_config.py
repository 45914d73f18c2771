import pytest
from mmengine.config import Config

from fgreg_plugin import UsageError
from fgreg_plugin.training.config_files import read_config
from fgreg_plugin.training.experiment import Experiment


def test_a_baseline_is_found_by_name():
    assert read_config('baselines/adl').model.regularisers[0].type == 'ADL'


@pytest.mark.parametrize(
    ('name', 'hint'),
    [('sps_r50_cubs', 'mean sps_r50_cub or'), ('adl', 'mean baselines/adl'), ('zzz', 'are in')],
)
def test_an_unknown_name_gets_a_short_hint(name, hint):
    with pytest.raises(UsageError, match=hint) as error:
        read_config(name)
    assert 'plain_digits' not in str(error.value)


@pytest.mark.parametrize(
    ('settings', 'flag', 'fast'),
    [
        ({}, True, {'bf16': None}),
        ({'fast': False}, True, {'bf16': None}),
        ({'fast': {'bf16': False}}, True, {'bf16': False}),
        ({'fast': {'bf16': False}}, False, False),
    ],
)
def test_the_fast_flag_leaves_options_that_can_be_set(settings, flag, fast):
    Experiment(cfg := Config(settings)).apply_options({}, flag)
    assert cfg.fast == fast
