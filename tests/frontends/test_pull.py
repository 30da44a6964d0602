"""`tiercel pull`, `list` and `rm`, with a mock Hub and a temporary Hub cache."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.batches import encode_lines, make_lines
from tests.support.gguf_files import GgmlType, write_gguf
from tests.support.mock_http import start_mock_server
from tests.support.mock_hub import REPOSITORY, start_mock_hub
from tests.support.pulled_models import create_environment
from tests.support.server import run_cli, start_server
from tiercel import LLM

_WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def isolated_home(tmp_path, monkeypatch):
    for name, value in create_environment(tmp_path).items():
        monkeypatch.setenv(name, value)


def list_models(env):
    rows = map(json.loads, run_cli(env, "list", "--json").splitlines())
    return {row["name"]: row for row in rows}


def list_cached_files(tmp_path):
    return sorted(path.name for path in tmp_path.glob("hf/hub/models--*/snapshots/*/*"))


def count_packed_files(tmp_path):
    return len(list(tmp_path.glob("cache/*.packed")))


def download_with_hub_client(env, names):
    call = f"snapshot_download({REPOSITORY!r}, allow_patterns={names})"
    script = f"import huggingface_hub; huggingface_hub.{call}"
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


def test_pull_serve_and_remove(tmp_path, tiny_model):
    with start_mock_hub(tiny_model, tmp_path / "hf") as (env, _):
        run_cli(env, "pull", REPOSITORY, f"copy={REPOSITORY}")
    row = list_models(env)[REPOSITORY]
    assert (row["family"], row["bytes"]) == ("llama", (tiny_model / _WEIGHTS).stat().st_size)
    [packed_file] = tmp_path.glob("cache/*.packed")
    packed_inode = packed_file.stat().st_ino
    with start_server("--on-demand", env=env) as server:  # The Hub is no longer running.
        assert "did you mean org/model?" in run_cli(env, "rm", "org/modl", expect_failure=True)
        run_cli(env, "rm", REPOSITORY)
        assert server.post_request(model="copy").status_code == 200
        assert packed_file.stat().st_ino == packed_inode
        assert "Kept" not in run_cli(env, "rm", "copy")
        assert server.client.models.list().data == []
    assert not [*tmp_path.glob("hf/hub/models--*"), *tmp_path.glob("cache/*.packed")]


def test_sources_with_the_same_name_are_rejected(tmp_path):
    directories = [tmp_path / parent / "final" for parent in ("first", "second")]
    for directory in directories:
        directory.mkdir(parents=True)
    env = create_environment(tmp_path)
    output = run_cli(env, "pull", *map(str, directories), expect_failure=True)
    assert "have the same name, 'final'" in output


def test_name_is_replaced_only_with_force(tmp_path, tiny_model, scripted_model):
    env = create_environment(tmp_path)
    run_cli(env, "pull", f"chat={tiny_model}")
    error = run_cli(env, "pull", f"chat={scripted_model}", expect_failure=True)
    assert f"'chat' is already the name of {tiny_model}; pass --force" in error
    run_cli(env, "pull", "chat")  # an update
    assert list_models(env)["chat"]["source"] == str(tiny_model)
    run_cli(env, "pull", "--force", f"chat={scripted_model}")
    assert list_models(env)["chat"]["source"] == str(scripted_model)


def test_pulled_name_works_wherever_a_model_is_named(tmp_path, tiny_model, monkeypatch):
    env = create_environment(tmp_path)
    run_cli(env, "pull", f"chat={tiny_model}", "--precision", "q4")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat").mkdir()  # It is not a model, so it does not hide the name.
    with LLM("chat", draft="chat") as llm:
        assert "<LLM chat: q4" in repr(llm)
        assert f"drafts from {tiny_model}" in repr(llm)
    with LLM("chat", precision="bf16") as llm:
        assert "<LLM chat: bf16" in repr(llm)
    assert "on CPU at q4" in run_cli(env, "doctor", "chat")
    (tmp_path / "in.jsonl").write_bytes(encode_lines(make_lines(1, model="chat")))
    run_cli(env, "batch", "in.jsonl", "out.jsonl")
    with start_server("chat", env=env) as server:
        server.run_cli("deploy", "copy=chat")
        for name in ("chat", "copy"):
            assert server.post_request(model=name).status_code == 200


def test_list_reads_the_configuration_file(tmp_path):
    (config_path := tmp_path / "tiercel.toml").write_text('home = "state"')
    (directory := tmp_path / "state/models").mkdir(parents=True)
    (directory / "record.json").write_text(json.dumps({"name": "chat", "origin": REPOSITORY}))
    env = create_environment(tmp_path)
    del env["TIERCEL_HOME"]
    output = run_cli(env, "list", "--json", "--config", str(config_path))
    assert json.loads(output)["name"] == "chat"


def test_interrupted_pull_resumes_within_a_file(tmp_path, tiny_model):
    size = (tiny_model / _WEIGHTS).stat().st_size
    with start_mock_hub(tiny_model, tmp_path / "hf", max_offset=size // 2) as (env, _):
        assert "cannot pull" in run_cli(env, "pull", REPOSITORY, expect_failure=True)
    assert not list_models(env)[REPOSITORY]["complete"]
    with start_mock_hub(tiny_model, tmp_path / "hf") as (env, sent_bytes):
        run_cli(env, "pull", REPOSITORY)
    assert size // 2 <= sent_bytes[_WEIGHTS] < 0.6 * size
    [path] = tmp_path.glob(f"hf/hub/*/snapshots/*/{_WEIGHTS}")
    assert path.read_bytes() == (tiny_model / _WEIGHTS).read_bytes()


def test_corrupt_partial_file_is_discarded_or_removed(tmp_path, tiny_model):
    def interrupt_pull():
        with start_mock_hub(tiny_model, tmp_path / "hf", max_offset=2**20) as (env, _):
            run_cli(env, "pull", REPOSITORY, expect_failure=True)
        return next(tmp_path.glob("hf/hub/*/blobs/*.incomplete"))

    interrupt_pull().write_bytes(bytes(100))
    with start_mock_hub(tiny_model, tmp_path / "hf") as (env, _):
        assert "SHA-256" in run_cli(env, "pull", REPOSITORY, expect_failure=True)
    assert interrupt_pull().stat().st_size == 2**20
    run_cli(env, "rm", REPOSITORY)
    assert not list(tmp_path.glob("hf/hub/models--*"))


def test_files_of_another_program_are_kept(tmp_path, tiny_model):
    with start_mock_hub(tiny_model, tmp_path / "hf") as (env, _):
        download_with_hub_client(env, [_WEIGHTS])
        run_cli(env, "pull", REPOSITORY)
    assert f"hf cache rm model/{REPOSITORY}" in run_cli(env, "rm", REPOSITORY)
    assert list_cached_files(tmp_path) == [_WEIGHTS]
    assert count_packed_files(tmp_path) == 0


def test_files_that_another_program_downloads_during_the_pull_are_kept(tmp_path, tiny_model):
    repository = shutil.copytree(tiny_model, tmp_path / "repository")
    names = ["README.md", "tokenizer.json"]  # The pull also needs the second one.
    (repository / names[0]).write_text("Notes")

    def run_other_program(request):
        if request.headers["Range"] and any(tmp_path.glob("hf/hub/*/blobs/*.tiercel.incomplete")):
            download_with_hub_client(env, names)

    with start_mock_hub(repository, tmp_path / "hf", on_request=run_other_program) as (env, _):
        run_cli(env, "pull", REPOSITORY)
    run_cli(env, "rm", REPOSITORY)
    assert list_cached_files(tmp_path) == names


def test_weights_that_another_program_downloads_after_a_failed_pull_are_kept(tmp_path, tiny_model):
    with start_mock_hub(tiny_model, tmp_path / "hf", max_offset=2**20) as (env, _):
        run_cli(env, "pull", REPOSITORY, expect_failure=True)
    with start_mock_hub(tiny_model, tmp_path / "hf") as (env, _):
        download_with_hub_client(env, [_WEIGHTS])
    run_cli(env, "rm", REPOSITORY)
    assert list_cached_files(tmp_path) == [_WEIGHTS]


def test_pull_replaces_an_earlier_commit(tmp_path, tiny_model, scripted_model):
    for commit, directory in [("a" * 40, tiny_model), ("b" * 40, scripted_model)]:
        with start_mock_hub(directory, tmp_path / "hf", commit=commit) as (env, _):
            run_cli(env, "pull", REPOSITORY)
    assert list_models(env)[REPOSITORY]["source"] == f"{REPOSITORY}@{commit}"
    assert list_cached_files(tmp_path).count(_WEIGHTS) == count_packed_files(tmp_path) == 1
    run_cli(env | {"HF_HUB_OFFLINE": "1"}, "pull", f"offline={REPOSITORY}")


def test_gguf_quantizations_are_separate_models(tmp_path):
    (repository := tmp_path / "repository").mkdir()
    write_gguf(repository / "m-Q4_K_M.gguf", GgmlType.Q4_K)
    write_gguf(repository / "m-Q6_K.gguf", GgmlType.Q6_K)
    with start_mock_hub(repository, tmp_path / "hf") as (env, _):
        run_cli(env, "pull", f"{REPOSITORY}:Q4_K_M", f"{REPOSITORY}:Q6_K")
        assert "available: " in run_cli(env, "pull", f"{REPOSITORY}:Q2", expect_failure=True)
    run_cli(env, "rm", f"{REPOSITORY}:Q6_K")
    shutil.rmtree(tmp_path / "cache")  # A load packs the weights again.
    assert list_cached_files(tmp_path) == ["m-Q4_K_M.gguf"]
    assert [row["precision"] for row in list_models(env).values()] == ["q4"]
    with start_server("--on-demand", env=env) as server:
        assert server.post_request(model=f"{REPOSITORY}:Q4_K_M").status_code == 200


@pytest.mark.parametrize(("status", "model"), [(401, "org/typo"), (404, "org/typo:Q4_K_M")])
def test_mistyped_id_says_to_check_the_spelling(tmp_path, status, model):
    with start_mock_server(lambda *_: (status, {}, b"")) as hub:
        variables = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        env = create_environment(tmp_path) | variables
        for command in (["pull"], ["serve", "--port", "0"]):
            [line] = run_cli(env, *command, model, expect_failure=True).splitlines()
            assert "check the spelling" in line
    assert not list_models(env)
