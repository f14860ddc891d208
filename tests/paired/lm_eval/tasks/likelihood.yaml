task: likelihood
dataset_path: json
dataset_kwargs:
  data_files: {test: tasks/sums.jsonl}
test_split: test
output_type: loglikelihood
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: " {{answer}}"
metric_list:
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
  - {metric: acc, aggregation: mean, higher_is_better: true}
