import pytest

from tests.support.models import save_random_lora
from tests.support.server import start_server


@pytest.fixture(scope="package")
def adapters(tiny_model, shared_directory):
    """Map each adapter's name to its directory and its peft reference model."""
    options_by_name = {
        "a": {},
        "b": {"target_modules": ["v_proj", "up_proj"], "use_rslora": True, "r": 16},
        "c": {"rank_pattern": {"q_proj": 1}, "alpha_pattern": {"1.mlp.down_proj": 20}},
    }
    adapters_by_name = {}
    for seed, (name, lora_options) in enumerate(options_by_name.items()):
        directory = shared_directory / f"adapter-{name}"
        adapters_by_name[name] = (
            directory,
            save_random_lora(tiny_model, directory, seed, **lora_options),
        )
    return adapters_by_name


@pytest.fixture(scope="package")
def keyed_server(tiny_model, scripted_model, adapters):
    """A server with two workers that requires an API key."""
    flags = [f"--adapter={name}={directory}" for name, (directory, _) in adapters.items()]
    flags += [f"--merge-adapter=a@whole={adapters['a'][0]}", "--workers", "2", "--max-running", "4"]
    with start_server(
        f"m={tiny_model}",
        f"whole={tiny_model}",
        f"scripted={scripted_model}",
        *flags,
        "--max-queue",
        "28",
    ) as server:
        server.key = server.create_key()
        yield server
