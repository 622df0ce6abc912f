"""The names, flags and config keys that programs may rely on. One that goes needs an upgrade step in the changelog."""

import argparse
import inspect
from importlib import import_module

import yaml
from jsonargparse._parameter_resolvers import get_signature_parameters
from support.command import stagelm

from stagelm.cli.arguments import build_parser
from stagelm.configs import recipes

PACKAGES = ["", ".lightning_modules", ".datamodules", ".callbacks", ".strategies"]
PACKAGES += [".generation", ".decisions", ".rollouts", ".backbones", ".batch", ".models"]
METHODS = {
    "Generator": "generate stream",
    "Predictor": "decide",
    "LastCheckpoint": "find",
    "Sample": "reward_value update_from_meta_info to_dict from_dict",
    "BackboneAdapter": "load_config load_tokenizer load_model decoder blocks logits lora_targets make_room probe",
    "BaseModule": "forward log_probs hidden_states build derive_metrics",
    "Batch": "from_examples padded",
    "Backbone": "load_tokenizer create",
}


def arguments(name, function):
    """A module's or datamodule's arguments, with those that it hands to its parents, are also its config keys."""
    if inspect.isclass(function):
        return [f"{name}: {parameter.name}" for parameter in get_signature_parameters(function)]
    return [f"{name}: {parameter}" for parameter in inspect.signature(function).parameters]


def names():
    for package in (import_module(f"stagelm{suffix}") for suffix in PACKAGES):
        for name in package.__all__:
            yield f"{package.__name__}.{name}"
            value = getattr(package, name)
            if name != "Batch" and not (inspect.isclass(value) and issubclass(value, Exception)):  # made by us alone
                yield from arguments(name, value)
            for method in METHODS.get(name, "").split():
                yield from arguments(f"{name}.{method}", getattr(value, method))


def flags():
    [commands] = [action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        yield f"stagelm {command}"
        for action in (action for action in parser._actions if action.dest != "help"):
            for flag in action.option_strings or [action.metavar]:
                yield f"stagelm {command} {flag}"
                yield from (f"stagelm {command} {flag} {choice}" for choice in action.choices or ())


def config_keys(folder):
    """Those under `trainer` are Lightning's."""
    yield from (f"recipe {name}" for name in recipes())
    for key, value in yaml.safe_load(stagelm("fit", "--config=tiny", "--print_config", cwd=folder).ok().out).items():
        yield f"config {key}"
        yield from (f"config {key}.{inner}" for inner in value) if isinstance(value, dict) and key != "trainer" else ()


def test_released_names_flags_and_config_keys_remain(pytestconfig, tmp_path):
    released = (pytestconfig.rootpath / "tests/fixtures/interface.txt").read_text().splitlines()
    present = [*names(), *flags(), *config_keys(tmp_path)]
    assert [line for line in released if line not in present] == [], "users' programs rely on these"
