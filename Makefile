PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
CLI := "$(CURDIR)/$(BIN)/python" "$(CURDIR)/cli.py"
LINKED := build/linked/patchbench
DEFENSES := all
BRIEF := --protocol 1 --attack whitebox:objective=person --steps 400
DETR := hf:name=facebook/detr-resnet-50
FASTEST := darknet:cfg=darknet/yolo-fastest-1.1.cfg,weights=darknet/yolo-fastest-1.1.weights,names=darknet/coco.names

.PHONY: demo test lint bench boards publish publish-paper publish-inria publish-pennfudan
.PHONY: publish-sweep publish-detectors publish-seeds publish-attackers publish-transfer
.PHONY: publish-hardened publish-ablation ship-hardened bank reference

demo: $(READY)
	$(CLI) run --defense adyolo --attack whitebox

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder \
		-p no:benchmark $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(LINKED) && mkdir -p $(LINKED)
	ln -s "$(CURDIR)"/patchbench/[a-z]* "$(CURDIR)"/patchbench/__init__.py $(LINKED)
	for folder in attacks benchmark defenses leaderboard; do ln -s "$(CURDIR)/$$folder" $(LINKED); done
	$(BIN)/mypy
	cd $(LINKED)/.. && "$(CURDIR)/$(BIN)/lint-imports" "$(CURDIR)/pyproject.toml" --no-cache

bench: $(READY)
	$(BIN)/python -m pytest tests/speed --benchmark-quiet $(ARGS)

# The rest needs PATCHBENCH_DATA, with Yolo-Fastest's files in its darknet/ folder. Each resumes.
publish: publish-paper publish-inria publish-seeds publish-pennfudan publish-sweep publish-detectors
	$(MAKE) publish-attackers publish-transfer publish-hardened publish-ablation boards

publish-paper: $(READY)
	$(CLI) reproduce --suite inria --no-photos --keep --out leaderboard/reproduction
	for seed in 3 4; do \
		$(CLI) run --suite inria --protocol 1 --defense none --attack whitebox \
			--attack-seed $$seed --keep --out leaderboard/reproduction || exit; \
	done

publish-inria: DEFENSES := all,control
publish-pennfudan: export OMP_NUM_THREADS := 1
publish-inria publish-pennfudan: publish-%: $(READY)
	$(CLI) run --suite $* --defense $(DEFENSES) --attack standard --keep --out leaderboard/results

publish-seeds: DEFENSES := none,adyolo,m2
publish-seeds: $(READY)
	for seed in 1 2; do \
		$(CLI) run --suite inria --defense $(DEFENSES) --attack adaptive \
			--attack-seed $$seed --keep --out leaderboard/results || exit; \
	done

publish-sweep: $(READY)
	$(CLI) sweep --suite pennfudan --defense none,adyolo $(BRIEF) \
		--scale 0.1 --scale 0.15 --scale 0.2 --scale 0.3 --out leaderboard/sweep

# Other people's patches are scored, and not kept.
publish-attackers: DEFENSES := none
publish-attackers: $(READY)
	cd "$$PATCHBENCH_DATA" && $(CLI) run --suite inria --defense $(DEFENSES) --keep \
		--attack noise,natural:bound=0,natural,tsea,grey:on=torso,texture \
		--attack noise:on=background,appear,per-image,patch:path=patches \
		--out "$(CURDIR)/leaderboard/results"
	rm -f leaderboard/results/*/*-patch_path_patches-*/patch.png

# Attacks on its weak points; every published patch under other conditions; and all VOC's classes.
HARDENED := $(CLI) run --keep --out leaderboard/hardened --defense
publish-hardened: $(READY)
	$(CLI) run --suite inria --defense hardened --keep --out leaderboard/results \
		--attack vanish,appear,appear:on=person,search
	for other in "inria --threat moved" "inria --threat physical" "inria --scale 0.1" \
		"inria --scale 0.3" "inria --scale 0.4" pennfudan; do \
		$(HARDENED) hardened --attack known:results=leaderboard/results --suite $$other || exit; \
	done
	for defense in none hardened; do \
		$(CLI) score --data "$$PATCHBENCH_DATA/VOCdevkit/VOC2007/ImageSets/Main/test.txt" \
			--defense $$defense --ap-rule voc07 || exit; \
	done
	$(HARDENED) hardened --suite inria --attack adaptive --scale 0.3
	$(HARDENED) hardened --suite inria --attack adaptive --steps 10000

# The first round, and the same with each part left out.
publish-ablation: $(READY)
	for without in "" ,patches=false ,attack_steps=0 ,patch_class=false ,noise=0; do \
		$(HARDENED) hardened:rounds=1$$without --suite inria --attack known,adaptive,decoy || exit; \
	done

# Then make ROUNDS its default, and delete its published cells.
ship-hardened: ROUNDS := 2
ship-hardened: $(READY)
	$(CLI) train --suite inria --defense hardened:rounds=$(ROUNDS) --out build/hardened.safetensors
	$(BIN)/python -m patchbench.experiments.shipping build/hardened.safetensors

publish-transfer: $(READY)
	cd "$$PATCHBENCH_DATA" && $(CLI) run --suite pennfudan --detector $(DETR) --defense none --keep \
		--attack "noise,tsea:only='yolov2+$(FASTEST)'" --out "$(CURDIR)/leaderboard/transfer"

# From the data's folder, so that records name no path of this machine.
publish-detectors: $(READY)
	cd "$$PATCHBENCH_DATA" && $(CLI) matrix --suite pennfudan $(BRIEF) \
		yolov2 $(DETR) $(FASTEST) --out "$(CURDIR)/leaderboard/matrix"
	cd "$$PATCHBENCH_DATA" && $(CLI) run --suite "$(CURDIR)/examples/yolo-fastest.toml" \
		--detector $(FASTEST) --defense none,adyolo --attack standard \
		--out "$(CURDIR)/leaderboard/yolo-fastest"

# A new bank is a new version of `adaptive` and `known`.
bank: $(READY)
	$(BIN)/python -m patchbench.experiments.bank_building "$$PATCHBENCH_DATA"

reference: $(READY)
	$(BIN)/python -m patchbench.experiments.api_reference > docs/api.md

boards: $(READY)
	for board in leaderboard/results leaderboard/yolo-fastest leaderboard/transfer \
		leaderboard/hardened; do \
		$(CLI) leaderboard $$board --no-published --out $$board/README.md; \
	done
	$(BIN)/python -m patchbench.experiments.front_page README.md

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
