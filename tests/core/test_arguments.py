import argparse
import json

import numpy
import pytest
import torch

from observatory.core.arguments import recordable
from tests.support.any_loop import with_accelerate, with_lightning, with_torch
from tests.support.toys import Toy, recorded, rows, trained

SECRET = "hunter2hunter2"


def test_trainers_arguments_are_recorded_without_its_token():
    trained(Toy(), rows(4), hub_token=SECRET, learning_rate=0.25, lr_scheduler_type="cosine")
    arguments = recorded("run")[0]["run"]["arguments"]
    wanted = {"learning_rate": 0.25, "lr_scheduler_type": "cosine", "hub_token": "***", "model": "Toy", "seed": 42}
    assert {name: arguments[name] for name in wanted} == wanted
    assert SECRET not in json.dumps(arguments)


@pytest.mark.newest_only
@pytest.mark.parametrize("loop", [with_torch, with_accelerate, with_lightning])
def test_another_loops_arguments_are_what_can_be_known(loop):
    given = {} if loop is with_torch else {"config": {"rank": 8, "api_key": SECRET}}
    loop(**given)
    arguments = recorded("run")[0]["run"]["arguments"]
    wanted = {"optimizer": "AdamW", "learning_rate": 0.01, "betas": [0.9, 0.999], "batch_size": 2}
    wanted |= {"rank": 8, "api_key": "***"} if given else {}
    assert {name: arguments.get(name) for name in wanted} == wanted


@pytest.mark.newest_only
@pytest.mark.parametrize(
    "arguments",
    [
        {"wandbApiKey": SECRET},
        {"HF_TOKEN": SECRET},
        {"storage": {"options": [{"db-password": SECRET}]}},
        {"api_keys": [SECRET]},
        {"hf_tokens": SECRET},
        {"database": f"me:{SECRET}@host:5432/x"},
        {"notify": f"hooks.slack.com/services/{SECRET}"},
        {"credentials": {"mine": SECRET}},
        {"tracking": f"https://me:{SECRET}@host/x"},
        {"notify": f"https://hooks.example/services/{SECRET}"},
        {"data": f"s3://bucket/x?sig={SECRET}"},
        {"extra": f"hf_{SECRET}ABCDEF"},
        {"extra": f"region=eu,password={SECRET}"},
        {"argv": ["train.py", "--token", SECRET]},
        {"copied": "from-the-environment"},
        {"client": argparse.Namespace(secret=SECRET)},
        {"anything": ValueError(SECRET)},
    ],
)
def test_secrets_are_hidden(arguments, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")
    text = json.dumps(recordable(arguments))
    assert SECRET not in text
    assert "from-the-environment" not in text


@pytest.mark.newest_only
def test_look_alikes_of_secrets_are_kept():
    plain = {"max_new_tokens": 5, "pad_token_id": 0, "tokenizer_name": "a/b", "use_auth_token": True, "out": "s3://a/b"}
    assert recordable(plain | {"rate": numpy.float32(0.5), "dtype": torch.bfloat16, "limit": float("inf")}) == plain | {
        "rate": 0.5,
        "dtype": "torch.bfloat16",
        "limit": "inf",
    }


@pytest.mark.newest_only
def test_a_value_that_a_lazy_config_cannot_give_is_left_out():
    class Lazy(dict):
        def __getitem__(self, key):
            return self.get(key)()

    assert recordable({"config": Lazy(unset=lambda: 1 / 0, rank=lambda: 8)}) == {"config": {"rank": 8}}


@pytest.mark.newest_only
def test_the_size_is_bounded():
    huge = {f"table{i}": {f"row{j}": ["x" * 150] * 30 for j in range(500)} for i in range(9)} | {"text": "x" * 10**6}
    huge["itself"], huge["learning_rate"] = huge, 0.1
    assert len(json.dumps(recordable(huge))) < 20_000
    assert recordable(huge)["learning_rate"] == 0.1
