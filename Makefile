# Each target sets up what it needs in .venv and build/.
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
WERROR ?= OFF
TEST_WORKERS ?= 3

COMMA := ,
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
unexport MAKEFLAGS  # Ninja cannot join the jobserver of make 4.3.
unexport PYTHONDONTWRITEBYTECODE  # pip leaves bytecode to the first import of each module.
NATIVE := $(shell find csrc pyext tests bench -name '*.cpp' -o -name '*.h' -o -name '*.cu*')
COMPILED := $(shell find csrc pyext -type f) CMakeLists.txt
CMAKE := $(BIN)/cmake -G Ninja -DTIERCEL_CUDA=OFF -DTIERCEL_WERROR=$(WERROR)
# Under make -j, one pip at a time changes the environment.
PIP_INSTALL := flock .venv/pip $(BIN)/pip install --quiet --no-compile
# PyTorch's threads spin while they wait, which is slow on cores that the workers share.
PYTEST := env OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(TEST_WORKERS) --dist loadfile

.PHONY: serve test test-native test-agents test-neon build-shim test-shim test-sanitized \
  test-sanitized-python gpu-wheels gpu-check lint bench console-libraries clean

serve: .venv/installed
	$(BIN)/tiercel serve $(MODEL) $(FLAGS)

test: test-native .venv/group-test
	$(PYTEST) $(FLAGS)

# The C++ tests link the same objects as the Python module.
test-native: .venv/installed
	$(BIN)/cmake --build build/python --target native_tests
	$(BIN)/ctest --test-dir build/python --output-on-failure

# Real coding agents from npm, against a scripted model. Needs Node.js 26, unshare and ip.
test-agents: .venv/installed .venv/group-test
	tests/agents/run $(FLAGS)

test-sanitized: test-sanitized-python sanitize-thread

# These cover the bindings, and object lifetimes across Python and the engine's threads. Unoptimized
# kernels are too slow for real models. AddressSanitizer must be loaded first, with the C++ runtime.
SANITIZED_TESTS := $(patsubst %,tests/engine/test_%.py,attention layer_configs matmul sampling speculation) \
  -k '(rejects_invalid or copied_pages or zero_and_empty or penalties_and_bias or engine_deletion \
  or (batch_invariant and q8)) and not (portable or gpu)'
test-sanitized-python: sanitize-address,undefined .venv/installed .venv/group-test
	$(BIN)/cmake --build build/sanitize-address-undefined --target _engine
	SANITIZED_ENGINE_PATH=$$(echo build/sanitize-address-undefined/pyext/_engine.*.so) \
	  LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=1 setarch -R $(BIN)/python -m pytest --capture=sys \
	  -p tests.support.sanitized_engine $(SANITIZED_TESTS)

SINGLE_THREADED_TESTS := kv_cache_test|scheduler_test|state_cache_test|step_cost_model_test

# Optimizing the instrumented kernels would take minutes. Address randomization can break a sanitizer.
# The linker flags save a third of the disk space.
sanitize-%: .venv/group-build
	$(CMAKE) -B 'build/$(subst $(COMMA),-,$@)' -DCMAKE_BUILD_TYPE=None \
	  -DTIERCEL_PYTHON_MODULE=ON -DPython_EXECUTABLE=$(BIN)/python \
	  -Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir) \
	  -DCMAKE_CXX_FLAGS='-O0 -g1 -fsanitize=$* -fno-sanitize-recover=all' \
	  -DCMAKE_EXE_LINKER_FLAGS='-gz -Wl,-z,pack-relative-relocs'
	$(BIN)/cmake --build 'build/$(subst $(COMMA),-,$@)' --target native_tests
	setarch -R $(BIN)/ctest --test-dir 'build/$(subst $(COMMA),-,$@)' --output-on-failure \
	  $(if $(filter thread,$*),--exclude-regex '$(SINGLE_THREADED_TESTS)')

NEON_TESTS := exact_matmul_test extensions_test kernels_test

# Needs aarch64-linux-gnu-g++ and qemu-aarch64.
test-neon: .venv/group-build
	$(CMAKE) -B build/neon -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
	$(BIN)/cmake --build build/neon --target $(NEON_TESTS)
	for name in $(NEON_TESTS); do qemu-aarch64 -cpu max build/neon/tests/native/$$name || exit; done

# The GPU's tests, with its kernels on the CPU. Needs x86-64 and a CUDA toolkit's headers.
test-shim: build-shim .venv/installed .venv/group-test
	tests/cuda_emulator/run $(PYTEST) --gpu $(FLAGS)

build-shim: .venv/group-build .venv/group-test .venv/group-emulator
	$(CMAKE) -B build/native -DTIERCEL_CUDA_EMULATOR=ON \
	  -DCMAKE_INCLUDE_PATH=$$(echo $(CURDIR)/.venv/lib/*/site-packages/nvidia/cu13/include)
	$(BIN)/cmake --build build/native --target emulator

# Fetches what gpu-check needs into build/wheels, for a machine whose Python is GPU_PYTHON. Delete
# those that the machine has already.
GPU_PYTHON ?= $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
gpu-wheels: .venv/group-build
	$(BIN)/pip download --quiet --no-build-isolation --dest build/wheels --only-binary :all: \
	  --ignore-requires-python --python-version $(GPU_PYTHON) --group gpu-check .

gpu-check:
	PYTHON=$(PYTHON) tests/gpu/check $(FLAGS)

lint: .venv/installed .venv/group-test .venv/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tests/check_includes.py
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: .venv/installed .venv/group-bench
	$(BIN)/python -m bench $(FLAGS)

# Rebuilds the console's committed bundle of libraries. Needs Node.js 26. To move to the latest
# releases, pass UPGRADE=1.
console-libraries:
	cd tools/console_libraries && npm ci $(if $(UPGRADE),&& npm run upgrade) && npm run build

clean:
	rm -rf .venv build

.venv/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

.PRECIOUS: .venv/group-%
.venv/group-%: pyproject.toml .venv/pip
	$(PIP_INSTALL) --group $*
	touch $@

.venv/installed: .venv/group-build $(COMPILED)
	$(PIP_INSTALL) --no-build-isolation --editable . \
	  -Cbuild-dir=build/python -Ccmake.define.TIERCEL_WERROR=$(WERROR)
	touch $@
