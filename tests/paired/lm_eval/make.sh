#!/bin/sh
# Writes the sample logs in this folder, with `pip install 'lm-eval[hf]==0.4.12'`. Run it from here.
set -eu
out=$(mktemp -d)
run() {
    name=$1 tasks=$2 dtype=$3
    shift 3
    lm_eval --model hf --model_args "pretrained=HuggingFaceTB/SmolLM2-135M-Instruct,dtype=$dtype" --device cpu \
        --include_path tasks --tasks "$tasks" --batch_size 10 --log_samples --output_path "$out/$name" "$@"
    for task in $(echo "$tasks" | tr , ' '); do
        mv "$out/$name"/*/samples_"$task"_*.jsonl "$task-$name.jsonl"
    done
}
run float32 sums,choices,likelihood float32
run bfloat16 sums,choices bfloat16
run cut-short sums float32 --gen_kwargs max_gen_toks=10  # too few tokens to reach the "####"
