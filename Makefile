BIN := .venv/bin
ENV := .venv/installed
PYTEST := $(BIN)/pytest -q --numprocesses=$(or $(WORKERS),3) --dist=loadfile --no-loadscope-reorder
SMOKE := tests/e2e/test_smoke.py
IN_LAB := lab/lab on login alice

.PHONY: help demo test test-quick test-unit test-slow test-vm test-spark test-argo test-training lint format lab lab-down parity-kind bench soak docs
.NOTPARALLEL:

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

demo: ## run a pod as a Slurm job, on the site's Slurm, in the lab or locally
	@scripts/demo $(ARGS)

ifdef ARGS
test: packages-test lint
	@$(PYTEST) -m 'not slow' $(ARGS)
else
test: test-quick ## test-quick, then the other end-to-end tests (needs root)
	@$(PYTEST) -m 'not slow' --ignore=tests/unit --ignore=$(SMOKE) --junitxml=build/e2e.xml
endif

test-quick: packages-test lint ## lint, unit tests and a smoke test, each only if the last passed (needs root)
	@$(PYTEST) -m 'not slow' tests/unit
	@$(BIN)/pytest -q --exitfirst $(SMOKE)

test-unit: $(ENV) ## the tests that need no lab
	@$(PYTEST) tests/unit $(ARGS)

test-slow: packages-slow $(ENV) ## the tests that `test` leaves out (needs root)
	@$(PYTEST) -m slow $(ARGS)

test-vm: packages-test $(ENV) ## pods on a virtual machine with NFS and cgroup v2; downloads 150 MB (needs root)
	@$(BIN)/pytest -v tests/vm/on_nfs.py $(ARGS)

lint: $(ENV) ## style, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(ENV) ## mend what ruff can
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

lab: packages-lab $(ENV) ## start a Slurm site in namespaces (needs root)
	@lab/lab up
	@echo "The lab is up. For a shell in it: $(IN_LAB)"

lab-down: ## end the lab
	@lab/lab down

parity-kind: ## run the parity cases on kind, as the reference (needs Docker)
	@scripts/parity-kind $(ARGS)

bench: packages-bench $(ENV) ## measure speed and memory in a new lab, into build/benchmarks (needs root)
	@export HPK_LAB=bench; lab/lab down; trap 'lab/lab down' EXIT; lab/lab up && { \
	    $(IN_LAB) env -C /opt/hpk/checkout python -m benchmarks $(ARGS); status=$$?; \
	    mkdir -p build/benchmarks; cp -r "$$(lab/lab dir)"/home/alice/hpk-benchmarks/. build/benchmarks; exit $$status; }

soak: packages-test $(ENV) ## 2,000 pods in a new lab, with random faults and an upgrade (needs root)
	@$(BIN)/pytest -q -s tests/soak/soak.py $(ARGS)

test-spark: packages-test $(ENV) ## Spark in the lab; downloads 450 MB (needs root)
	@$(BIN)/pytest -s tests/e2e/test_workloads.py -k spark

test-argo: packages-test $(ENV) ## Argo Workflows in the lab, from ARGO_DIR (needs root)
	@test -n "$(ARGO_DIR)" || { echo "Set ARGO_DIR, as docs/workloads.md says." >&2; exit 1; }
	@$(BIN)/pytest -s tests/e2e/test_argo.py

test-training: packages-test $(ENV) ## PyTorch and operators in the lab, from PYTORCH_DIR and OPERATORS_DIR (needs root)
	@test -n "$(PYTORCH_DIR)$(OPERATORS_DIR)" || { echo "Set PYTORCH_DIR or OPERATORS_DIR, as docs/workloads.md says." >&2; exit 1; }
	@$(BIN)/pytest -s tests/e2e/test_training.py

docs: $(ENV) ## write the pages that come from the code
	$(BIN)/python scripts/settings_page.py >docs/settings.md

packages-%:
	@lab/packages $*

$(ENV): pyproject.toml requirements-dev.txt
	@echo "Making the Python environment in .venv"
	@test -x $(BIN)/pip || { python=$$(./launch --python) && "$$python" -I -m venv .venv; }
	@$(BIN)/python -I -m pip install --quiet --disable-pip-version-check --constraint requirements-dev.txt --editable '.[dev]'
	@touch $@
