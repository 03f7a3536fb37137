# Every target does its own set-up. RUNTIME=docker|namespaces chooses where scenarios run.
PYTHON ?= python3
VENV ?= .venv
RUNTIME ?=
JOBS ?= 3
COUNT ?= 50

BIN := $(VENV)/bin
PYTEST := $(if $(RUNTIME),DISTLAB_RUNTIME=$(RUNTIME) )$(BIN)/python -m pytest
EXTRAS := $(shell sed -n '/^\[project.optional-dependencies\]/,/^$$/s/^\([a-z]*\) = .*/\1/p' pyproject.toml)
CORE_TESTS := tests/scenario tests/history tests/conformance/test_node.py tests/end_to_end/test_files.py \
	tests/end_to_end/test_ports.py tests/end_to_end/test_failures.py tests/end_to_end/test_probes.py
TORCH_TESTS := tests/versions tests/training tests/gradients tests/resume tests/evaluation tests/probe/test_gpus.py \
	$(patsubst %,tests/end_to_end/test_%.py,collectives hangs step_trigger torch simulated_gpus) tests/workloads/test_ddp.py \
	'tests/workloads/test_bundled.py::test_each_workload_once[ddp]' --ignore tests/resume/test_libraries.py -k 'not framework'
LOWEST := $(shell sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p; s/^ray = \["\(.*\)>=\(.*\)"\]/"\1==\2"/p' pyproject.toml)
PLANTED_BUGS := tests/gallery/test_rows.py tests/end_to_end tests/launchers

.PHONY: install programs base-images lint docs reference pictures test test-fast histories test-core test-versions test-lowest test-deepspeed test-slurm test-nfs test-kubernetes test-gpu sweeps audit-sweep hunt-sweep warm-sweep gallery soak benchmark
.PRECIOUS: $(VENV)/.has-%
.SECONDEXPANSION:

install: $(VENV)/.has-all $(patsubst %,$(VENV)/with/%/.ready,openmpi mpich deepspeed hydra)

programs:
	tests/install-programs

# The tests build these when they first need them. Beside `lint`, it uses a core that would be idle.
base-images: $(VENV)/.has-dev programs
	PYTHONPATH=tests $(BIN)/python -m support.images
	PYTHONPATH=tests $(BIN)/python -c 'import kubernetes_cluster; kubernetes_cluster.install()'

# A scenario installs the extra that has its name, or else torch.
scenario-%: $(VENV)/.has-$$(or $$(filter $$*,$(EXTRAS)),torch)
	$(PYTEST) $(or $(wildcard scenarios/$*/scenario.yaml),scenarios/$*)

scenario-mpi: $(VENV)/with/openmpi/.ready
	DISTLAB_PYTHON=$(abspath $(<D))/bin/python $(PYTEST) scenarios/mpi/scenario.yaml

scenario-deepspeed: $(VENV)/with/deepspeed/.ready
	DISTLAB_PYTHON=$(abspath $(<D))/bin/python $(PYTEST) scenarios/deepspeed/scenario.yaml

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual in site/. A broken link or anchor fails.
docs: $(VENV)/.has-docs
	$(BIN)/python -m mkdocs build --strict

# Rewrites the parts of the manual that are generated from the code.
reference: $(VENV)/.has-test
	PYTHONPATH=tests $(BIN)/python -m manual

# Audits docs/examples/first-audit, and takes the pictures in docs/pictures of its report. Needs Chromium.
pictures: $(VENV)/.has-torch $(VENV)/.has-test programs
	PYTHONPATH=tests $(BIN)/python -m pictures

test: install programs
	$(PYTEST) -n $(JOBS) --dist worksteal $(ARGS)

# What needs no cluster, no torch and no other program.
test-fast: $(VENV)/.has-test
	$(PYTEST) -n $(JOBS) --dist worksteal -m 'not needs and not sweep and not gpu' $(ARGS)

# Runs the gallery and the planted bugs, and adds to tests/histories those runs that it lacks.
histories: install programs
	drafts=$$(mktemp -d) && trap 'rm -r "$$drafts"' EXIT && \
		$(PYTEST) -n $(JOBS) -m 'not gpu' --set-histories-aside=$$drafts $(or $(ARGS),$(PLANTED_BUGS)) && \
		PYTHONPATH=tests $(BIN)/python -m support.stored_histories $$drafts

# Clusters without torch, for other Pythons: make test-core PYTHON=python3.13 VENV=.venv-3.13
test-core: $(VENV)/.has-test
	$(PYTEST) -n $(JOBS) -W error::pytest.PytestUnraisableExceptionWarning $(CORE_TESTS) $(ARGS)

# Each of these makes an environment of its own, without the pins.
test-versions: test-torch-2.4 test-torch-2.8 test-torch-newest test-deepspeed test-lowest

# An older pytest loads plugins before it reads `pythonpath`.
in_own_environment = $(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-$@ && \
	$(BIN)/uv pip install --quiet --upgrade --compile-bytecode --python $(VENV)-$@/bin/python $(1) && \
	PYTHONPATH=tests $(subst $(BIN),$(VENV)-$@/bin,$(PYTEST)) -n $(JOBS) --dist worksteal

# Any release will do, as in `make test-torch-2.6`. Up to 2.6, Triton needs setuptools and does not say so.
test-torch-%: programs | $(BIN)/uv
	$(call in_own_environment,-e '.[gallery]' -e '.[test]' setuptools $(if $(filter newest,$*),,'torch==$*.*')) \
		-p support.releases $(TORCH_TESTS) $(ARGS)

test-deepspeed: | $(BIN)/uv
	$(call in_own_environment,-e '.[test]' -e '.[torch]' deepspeed) -m sweep tests/versions/test_deepspeed.py $(ARGS)

test-lowest: | $(BIN)/uv
	$(call in_own_environment,-e '.[test]' -e '.[torch]' $(LOWEST)) $(CORE_TESTS) tests/workloads/test_ray.py \
		-m '' -k 'not sweep or (either_version and recv-0)' $(ARGS)

# Needs root. RECORD=1 stores what Slurm does as the answers that `make test` expects of the lab.
test-slurm: $(VENV)/.has-test
	tests/slurm/unpack
	$(PYTEST) -m '' tests/slurm $(ARGS)

# Needs root. RECORD=1 stores what NFS does as the answers that `make test` expects of the lab.
test-nfs: $(VENV)/.has-test
	tests/nfs/unpack
	$(PYTEST) -m '' tests/nfs/test_habits.py $(ARGS)

# Needs root, Docker and micromamba. It makes a cluster of two kubelets with no route out, and removes it.
test-kubernetes: $(VENV)/.has-torch $(VENV)/.has-test programs
	$(PYTEST) -m '' --on-kubernetes -k kubernetes tests/on_kubernetes tests/conformance $(ARGS)

test-gpu: $(VENV)/.has-torch $(VENV)/.has-test
	$(PYTEST) -m gpu tests/gpu $(ARGS)

sweeps: install programs
	$(PYTEST) -m sweep --ignore tests/soak --ignore tests/versions --ignore tests/slurm --ignore tests/on_kubernetes \
		--deselect tests/nfs/test_habits.py::test_a_real_nfs_gives_the_stored_answers \
		--deselect tests/conformance/test_ordinary_user.py::test_on_kubernetes \
		--ignore-glob 'tests/gallery/test_*_sweep.py' $(ARGS)

audit-sweep: install programs
	$(PYTEST) -m sweep tests/gallery/test_audit_sweep.py $(ARGS)

hunt-sweep: install programs
	$(PYTEST) -m sweep tests/gallery/test_hunt_sweep.py $(ARGS)

warm-sweep: install programs
	$(PYTEST) -m sweep tests/gallery/test_warm_sweep.py $(ARGS)

gallery: install programs
	$(PYTEST) scenarios/gallery $(ARGS)

soak: install programs
	SOAK_COUNT=$(COUNT) $(PYTEST) -m sweep tests/soak $(ARGS)

benchmark: $(VENV)/.has-torch $(VENV)/.has-test programs
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# These add to the environment without being in it: the two MPIs have files of the same names, Lightning and
# Transformers act otherwise once they can import mpi4py or DeepSpeed, and Hydra needs an older ANTLR than moto.
SITE := import site; print(site.getsitepackages()[0])
$(VENV)/with/%/.ready: constraints.txt | $(VENV)/.has-$$(if $$(filter deepspeed,$$*),torch,test)
	$(BIN)/python -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(SITE)')')" >"$$($(@D)/bin/python -c '$(SITE)')/shared.pth"
	grep -v ^antlr4 constraints.txt >$(@D)/constraints.txt
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet -c $(@D)/constraints.txt \
		$(if $(filter hydra,$*),hydra-submitit-launcher==1.2.0 hydra-core==1.3.8,$*) $(if $(findstring mpi,$*),mpi4py numpy)
	@touch $@

# Nodes see the environment read-only, so what is not compiled here is compiled at every start.
# pip is the fallback because uv does not read pip's settings, such as a mirror.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt -e '.[$*]' \
		|| $(BIN)/python -m pip install --quiet -c constraints.txt -e '.[$*]'
	$(BIN)/python -m compileall -q lab
	@touch $@ $(if $(filter all,$*),$(addprefix $(VENV)/.has-,$(EXTRAS)))
