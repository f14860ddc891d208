task: sums
dataset_path: json
dataset_kwargs:
  data_files: {test: tasks/sums.jsonl}
test_split: test
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{answer}}"
num_fewshot: 2
fewshot_config:
  sampler: first_n
  samples:
    - {question: "Bo has 3 figs and gets 2 more. How many now?", answer: "3 + 2 = 5\n#### 5"}
    - {question: "Al has 7 mugs and gets 1 more. How many now?", answer: "7 + 1 = 8\n#### 8"}
generation_kwargs: {until: ["Question:"], do_sample: false, max_gen_toks: 18}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, regexes_to_ignore: ["(?s).*#### ", "\\.$"]}
filter_list:
  - name: strict-match
    filter:
      - {function: regex, regex_pattern: "#### (-?[0-9.,]+)"}
      - {function: take_first}
  - name: flexible-extract
    filter:
      - {function: regex, group_select: -1, regex_pattern: "(-?[0-9]+)"}
      - {function: take_first}
