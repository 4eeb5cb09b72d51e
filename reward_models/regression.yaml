# train-rm --config reward_models/regression.yaml
kind: regression
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: reward_models/ratings.csv
output: runs/regression
ratings: [helpfulness, correctness]
