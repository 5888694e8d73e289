"""Settings work as people type them, and a wrong one names its cause."""

import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from observatory import ObservatoryCallback, SettingsError
from observatory.core.settings import OPTIONS, Settings

VARIABLES = sorted(name for name, option in OPTIONS.items() if option.metadata["variable"])


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *[("pressure_threshold", typed, 0.85) for typed in ("85%", "0.85", " 85 % ", ".85", "'85%'")],
        *[("host_memory_limit", typed, 8 << 30) for typed in ("8GiB", "8 gib", "8Gi", "8192MiB", "8589934592")],
        *[("host_memory_limit", typed, 8 * 10**9) for typed in ("8 gb", "8GB", "8G", "8e9")],
        *[("exact", typed, True) for typed in ("True", "yes", "ON", "1", " true\r")],
        *[("summary", typed, False) for typed in ("False", "no", "0")],
        *[("max_slowdown", typed, 2) for typed in ("2", "2x", "2.0 X")],
        *[("sample_interval", typed, 0.5) for typed in ("0.5", "500ms", "0.5 s")],
        *[("stall_after", typed, 3600) for typed in ("1h", "1 Hour", "60 minutes", "60m", "3600 secs")],
        *[("peak_flops", typed, 312e12) for typed in ("312e12", "312 TFLOPS", "312 TFLOP/s")],
        *[("disable", typed, {"split", "gc-schedule"}) for typed in ("split,gc-schedule", "Split; gc_schedule ")],
        ("disable", '["split", "replay"]', {"split", "replay"}),
        ("mode", " Watch ", "watch"),
        ("prometheus_port", "9400", 9400),
        ("pushgateway_url", "localhost:9091/", "http://localhost:9091"),
        ("dir", "~/my runs", Path.home() / "my runs"),
        ("dir", "$HOME/my runs", Path.home() / "my runs"),
        ("sample_interval", "1e99", 1e9),
        ("max_skips", "", 5),
        ("mode", '""', "fix"),
    ],
)
def test_values_as_people_type_them(name, typed, value):
    assert getattr(Settings.load({}, {f"OBSERVATORY_{name.upper()}": typed}), name) == value


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"promethus_port": 1}, "'promethus_port'. Did you mean 'prometheus_port'"),
        ({"mode": "wach"}, "mode='wach'.*Did you mean 'watch'"),
        ({"mode": "off"}, "'off' is unknown. Valid: fix, watch"),
        ({"dir": "s3://bucket/runs"}, "not an address"),
        ({"disable": "splt"}, "Did you mean 'split'"),
        ({"pressure_threshold": 85}, "write '85%'"),
        ({"pressure_threshold": "0,85"}, "a comma can mean"),
        ({"host_memory_limit": 8}, "a unit is missing"),
        ({"max_slowdown": "50%"}, "a percentage can mean"),
        ({"prometheus_port": 70000}, "1 to 65535"),
        ({"stall_after": "00:10:00"}, "expected a time, such as"),
        ({"exact": "maybe"}, "true or false"),
        ({"max_skips": float("nan")}, "above 0"),
        ({"pushgateway_url": "9091"}, "write localhost:9091"),
        ({"pushgateway_url": "None"}, "not a switch"),
        ({"prometheus_textfile": "false"}, "not a switch"),
        ({"tracer_provider": "otlp"}, "get_tracer"),
    ],
)
def test_a_wrong_setting_is_refused_at_construction(keywords, cause):
    with pytest.raises(SettingsError, match=cause):
        ObservatoryCallback(**keywords)


def test_a_misspelt_variable_is_named_with_the_nearest(monkeypatch):
    monkeypatch.setenv("OBSERVATORY_PROMETEUS_PORT", "9400")
    with pytest.raises(SettingsError, match=r"OBSERVATORY_PROMETEUS_PORT. Did you mean OBSERVATORY_PROMETHEUS_PORT"):
        ObservatoryCallback()


def test_the_keyword_wins_even_over_a_wrong_variable():
    assert Settings.load({"mode": "watch"}, {"OBSERVATORY_MODE": "nonsense"}).mode == "watch"


def test_what_kubernetes_sets_for_a_service_of_our_name_is_passed_over():
    injected = {"OBSERVATORY_SERVICE_HOST": "10.0.0.1", "OBSERVATORY_PORT": "tcp://10.0.0.1:80"}
    assert Settings.load({}, injected) == Settings()


def test_settings_pickle():
    settings = Settings.load({"disable": ["split"], "dir": "runs"}, {})
    assert pickle.loads(pickle.dumps(settings)) == settings


@given(st.sampled_from(VARIABLES), st.text() | st.text("0123456789.,e+-% gGiBbxms/:[]~", max_size=12))
def test_any_text_is_a_value_or_an_error_that_names_the_variable(name, typed):
    variable = f"OBSERVATORY_{name.upper()}"
    try:
        Settings.load({}, {variable: typed})
    except SettingsError as error:
        assert variable in str(error)
