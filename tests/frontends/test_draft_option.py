"""`--draft` in `serve`, `deploy` and `doctor`."""

import json
import os
import shutil

import pytest

from tests.support.mock_hub import REPOSITORY, start_mock_hub
from tests.support.models import EMBEDDING_MODEL, save_random_llama, save_random_lora
from tests.support.server import get_startup_error, run_cli, start_server
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.draft import check_vocabulary, plan_draft_memory, read_draft_config
from tiercel.models.memory_plan import DeviceMemory, plan_memory
from tiercel.models.source import resolve_model_directory
from tiercel.settings import MIB, Settings


@pytest.fixture(scope="module")
def draft_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("draft")
    return save_random_llama(directory, vocab_size=49216, hidden_size=32, num_hidden_layers=1)


def copy_with_tokenizer_edit(source, directory, edit):
    path = shutil.copytree(source, directory / "edited") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    edit(tokenizer)
    path.write_text(json.dumps(tokenizer))
    return path.parent


def test_served_and_deployed_drafts_leave_replies_unchanged(tiny_model, draft_model, tmp_path):
    save_random_lora(tiny_model, tmp_path)
    flags = [f"plain={tiny_model}", f"m={tiny_model}", f"--draft=m={draft_model}"]
    flags += [f"--adapter=a@{name}={tmp_path}" for name in ("plain", "m")]
    with start_server(*flags, "--draft-tokens", 2, "--threads", 1) as server:
        server.run_cli("deploy", f"deployed={tiny_model}", "--draft", draft_model)

        def complete(model):
            fields = {"max_tokens": 40, "seed": 1, "logit_bias": {"700": 14, "800": 12}}
            return server.post_request(model=model, **fields).json()["choices"][0]["text"]

        assert complete("m") == complete("deployed") == complete("plain")
        assert complete("m-a") == complete("plain-a")
        assert server.log.count(f"drafts from {draft_model}") == 2


def test_draft_with_qwen_shard_names_is_downloaded(tiny_model, draft_model, tmp_path):
    directory = shutil.copytree(draft_model, tmp_path / "repository")
    shard_name = "model.safetensors-00001-of-00001.safetensors"
    (directory / "model.safetensors").rename(directory / shard_name)
    index = {"weight_map": {"model.norm.weight": shard_name}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with (
        start_mock_hub(directory, tmp_path / "hub") as (env, _),
        start_server(tiny_model, "--draft", REPOSITORY, "--threads", 1, env=env) as server,
    ):
        assert f"drafts from {REPOSITORY}" in server.log


def test_incompatible_vocabulary_is_rejected(tiny_model, tmp_path):
    def swap_tokens(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    draft = copy_with_tokenizer_edit(tiny_model, tmp_path, swap_tokens)
    for error in (
        get_startup_error(tiny_model, "--draft", draft),
        run_cli(os.environ, "doctor", tiny_model, "--draft", draft, expect_failure=True),
    ):
        assert f"cannot use the draft model {draft}: its vocabulary differs" in error
        assert "is 'b' instead of 'a'" in error


def test_added_tokens_may_differ(tiny_model, tmp_path):
    def rename_special_token(tokenizer):
        token = tokenizer["added_tokens"][-1]
        tokenizer["model"]["vocab"]["<new>"] = tokenizer["model"]["vocab"].pop(token["content"])
        token["content"] = "<new>"

    draft = copy_with_tokenizer_edit(tiny_model, tmp_path, rename_special_token)
    assert check_vocabulary(draft, tiny_model) is None


def test_encoders_are_rejected(tiny_model):
    encoder = resolve_model_directory(EMBEDDING_MODEL)
    with pytest.raises(StartError, match="it has no lm_head"):
        read_draft_config(encoder, read_model_config(tiny_model))
    with pytest.raises(StartError, match="the target model has no lm_head"):
        read_draft_config(tiny_model, read_model_config(encoder))


def test_doctor_needs_only_the_config_of_a_draft(tiny_model, draft_model, tmp_path):
    shutil.copy(draft_model / "config.json", tmp_path)
    report = run_cli(os.environ | {"TIERCEL_DRAFT": str(tmp_path)}, "doctor", tiny_model)
    assert "its vocabulary is checked when it is served" in report


@pytest.mark.parametrize("on_gpu", [False, True])
def test_both_models_fit_in_the_planned_memory(tiny_model, draft_model, on_gpu):
    target, draft = read_model_config(tiny_model), read_model_config(draft_model)
    settings = Settings(max_running=65536).apply_device_defaults(on_gpu)
    memory = DeviceMemory(4096 * MIB, on_gpu)
    undivided_plan = plan_memory(target, settings, memory)
    draft_plan, remaining_memory = plan_draft_memory(draft, target, undivided_plan, memory)
    plan = plan_memory(target, settings, remaining_memory)
    assert plan.total_bytes + draft_plan.total_bytes < memory.available_bytes
    assert plan.page_count < undivided_plan.page_count
    assert draft_plan.max_model_len == plan.max_model_len


@pytest.mark.parametrize(
    ("draft", "expected"), [("x", ["x", ""]), ("b=x", ["", "x"]), ("y,b=x", ["y", "x"])]
)
def test_draft_is_assigned_to_its_model(draft, expected):
    specs = Settings(models="a=one,b=two", draft=draft).parse_model_specs()
    assert [spec.draft for spec in specs] == expected


@pytest.mark.parametrize(
    ("models", "draft", "message_part"),
    [("a", "b=x", "with a served model"), ("", "x", "with a served model"), ("a", "x,y", "two")],
)
def test_draft_without_its_own_model_is_rejected(models, draft, message_part):
    with pytest.raises(StartError, match=message_part):
        Settings(models=models, draft=draft).parse_model_specs()
