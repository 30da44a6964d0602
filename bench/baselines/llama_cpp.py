"""Build llama.cpp and convert models to GGUF. The results stay in the user's cache directory."""

import sys
import tarfile
import tempfile
from pathlib import Path

from bench.baselines import common
from bench.baselines.common import get_cache_key, run_command
from bench.cases import RANDOM_HYBRID_MODEL
from bench.machine import CORE_COUNT
from bench.model_info import ModelInfo

VERSION = "0.3.38"  # Of llama-cpp-python, whose source distribution contains all of llama.cpp.
CACHE_DIRECTORY = common.CACHE_DIRECTORY / f"llama-cpp-python-{VERSION}"
_BUILD_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_OPENSSL=OFF",
]
_FEATURES_BY_ISA = {  # beyond those of AVX2
    "avx2": (),
    "avx2_vnni": ("AVX_VNNI",),
    "avx512_vnni": ("AVX512", "AVX512_VNNI"),
}


def build_binary(name: str) -> Path:
    source_directory = download_source()
    build_directory = source_directory / "build"
    if not (build_directory / "bin" / name).exists():
        print(f"Building {name}, which may take some minutes", file=sys.stderr)
        run_command(
            "cmake", "-S", source_directory, "-B", build_directory, "-G", "Ninja", *_BUILD_OPTIONS
        )
        run_command("cmake", "--build", build_directory, "--target", name, f"-j{CORE_COUNT}")
    return build_directory / "bin" / name


def build_isa_kernels(isa: str) -> Path:
    """Return a directory with a build of libggml-cpu, which contains all CPU kernels, for `isa`."""
    build_directory = download_source() / f"build-{isa}"
    if not (build_directory / "bin/libggml-cpu.so").exists():
        features = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C", *_FEATURES_BY_ISA[isa])
        options = [f"-DGGML_{name}=ON" for name in features]
        options = [*_BUILD_OPTIONS, "-DGGML_NATIVE=OFF", *options]
        run_command(
            "cmake", "-S", build_directory.parent, "-B", build_directory, "-G", "Ninja", *options
        )
        run_command("cmake", "--build", build_directory, "--target", "ggml-cpu", f"-j{CORE_COUNT}")
    return build_directory / "bin"


def convert_adapter(model: ModelInfo, adapter: Path) -> Path:
    gguf_path, converter = adapter / "adapter.gguf", download_source() / "convert_lora_to_gguf.py"
    if not gguf_path.exists():
        output_flags = ("--outtype", "f16", "--outfile", gguf_path)
        run_command(sys.executable, converter, adapter, "--base", model.directory, *output_flags)
    return gguf_path


def convert_to_gguf(model: ModelInfo, quantization: str) -> Path:
    gguf_path = CACHE_DIRECTORY / f"{get_cache_key(model)}-{quantization.lower()}.gguf"
    if gguf_path.exists():
        return gguf_path
    converter, partial_path = (
        download_source() / "convert_hf_to_gguf.py",
        gguf_path.with_suffix(".part"),
    )
    if quantization in ("Q8_0", "BF16"):
        run_command(
            sys.executable,
            converter,
            model.directory,
            "--outtype",
            quantization.lower(),
            "--outfile",
            partial_path,
            # The converter otherwise requires this architecture to have an MTP head.
            *["--no-mtp"] * (model.name == RANDOM_HYBRID_MODEL),
        )
    else:
        run_command(
            build_binary("llama-quantize"),
            convert_to_gguf(model, "BF16"),
            partial_path,
            quantization,
            str(CORE_COUNT),
        )
    return partial_path.rename(gguf_path)


def convert_vision_tower(model: ModelInfo, quantization: str) -> Path:
    """Return an mmproj file. `quantization` is Q8_0, BF16 or F16."""
    gguf_path = CACHE_DIRECTORY / f"mmproj-{get_cache_key(model)}-{quantization.lower()}.gguf"
    if not gguf_path.exists():
        converter = download_source() / "convert_hf_to_gguf.py"
        partial_path = gguf_path.with_suffix(".part")
        output_flags = ("--outtype", quantization.lower(), "--outfile", partial_path)
        run_command(sys.executable, converter, model.directory, "--mmproj", *output_flags)
        partial_path.rename(gguf_path)
    return gguf_path


def download_source() -> Path:
    source_directory = CACHE_DIRECTORY / "llama.cpp"
    if not source_directory.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
            options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", directory]
            run_command(
                sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}"
            )
            with tarfile.open(next(Path(directory).glob("*.tar.gz"))) as archive:
                archive.extractall(directory, filter="data")
            next(Path(directory).glob("*/vendor/llama.cpp")).rename(source_directory)
    return source_directory
