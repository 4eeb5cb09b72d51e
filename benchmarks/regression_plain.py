"""For comparison with regression.py: the usual recipe in plain transformers, with a new head that is trained too.

python benchmarks/regression_plain.py en-validation.jsonl.gz

It is tested on the first fold, and trained on the other two.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from regression import rated_rows
from scipy.stats import spearmanr

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 16

rows = list(rated_rows(Path(sys.argv[1])))
train = [row for row in rows if row["fold"] != 0]
test = [row for row in rows if row["fold"] == 0]
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1).eval()
ratings = np.array([row["rating"] for row in train])
targets = (ratings - ratings.mean()) / ratings.std()


def predict(row):
    inputs = tokenizer(row["prompt"], row["response"], truncation=True, max_length=256, return_tensors="pt")
    return model(**inputs).logits[0, 0]


steps = math.ceil(len(train) / BATCH_SIZE)
optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0)
schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
for batch in torch.randperm(len(train)).split(BATCH_SIZE):
    for index in batch:
        ((predict(train[index]) - targets[index]) ** 2 / len(batch)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()

with torch.no_grad():
    scores = ratings.mean() + ratings.std() * np.array([predict(row).item() for row in test])
truth = np.array([row["rating"] for row in test])
print(f"Spearman {spearmanr(scores, truth).statistic:.3f}, RMSE {math.sqrt(np.mean((scores - truth) ** 2)):.3f}")
