# Calibrates once, builds a ladder of sizes, and keeps only the files that stay close to the model.
#
#   make MODEL=openai-community/gpt2 BITS='5 6' MAX_KL=0.05
#   make --keep-going      # try the other sizes after one has failed the gate
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BITS ?= 5.5 6.5 8
MAX_KL ?= 0.05
OUT ?= out
# Optional files. Without them the model writes its own calibration text, and `eval` uses its usual prose and code.
CALIBRATION_TEXT ?=
EVAL_TEXT ?=
TENSORROLL ?= tensorroll

.PHONY: all FORCE
.DELETE_ON_ERROR:

all: $(BITS:%=$(OUT)/model-%.gguf) $(BITS:%=$(OUT)/model-%.html)

$(OUT)/model.stats: $(OUT)/model.settings $(wildcard $(MODEL)/*.safetensors) $(CALIBRATION_TEXT)
	$(TENSORROLL) calibrate "$(MODEL)" $(CALIBRATION_TEXT:%=--text %) -o $@

# A file takes its place only once it has passed. One that fails stays in candidates/, with its scores.
$(OUT)/model-%.gguf: $(OUT)/model.stats $(OUT)/gate.settings $(EVAL_TEXT)
	rm -f $@ $@.run.json $@.eval.json $(@:.gguf=.html)
	$(TENSORROLL) quantize "$(MODEL)" --stats $< --bits $* -o $(OUT)/candidates/$(@F)
	$(TENSORROLL) eval $(OUT)/candidates/$(@F) --against "$(MODEL)" $(EVAL_TEXT:%=--text %) --max-kl $(MAX_KL) \
	  --json >$(OUT)/candidates/$(@F).eval.json
	mv $(addprefix $(OUT)/candidates/$(@F),.eval.json .run.json) $(OUT)/candidates/$(@F) $(OUT)

$(OUT)/model-%.html: $(OUT)/model-%.gguf
	$(TENSORROLL) inspect $< --html $@

# Each is rewritten only when its settings change, so that another model or a stricter gate is noticed.
$(OUT)/model.settings: SETTINGS = $(MODEL) $(CALIBRATION_TEXT)
$(OUT)/gate.settings: SETTINGS = $(MAX_KL) $(EVAL_TEXT)
$(OUT)/model.settings $(OUT)/gate.settings: FORCE
	@mkdir -p $(OUT)
	@echo "$(SETTINGS)" | cmp -s - $@ || echo "$(SETTINGS)" >$@
