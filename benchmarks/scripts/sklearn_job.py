"""A user's script for a whole classification: sklearn_job.py TRAIN.csv TEST.csv LABEL OUT.csv.

Like lknn, it z-scores the numbers and one-hot encodes the rest.
"""

import sys

import pandas as pd
from sklearn.neighbors import KNeighborsClassifier

_, train_file, test_file, label, out = sys.argv
train, test = (pd.read_csv(file, engine="pyarrow") for file in (train_file, test_file))
table = pd.concat([train, test], ignore_index=True).drop(columns=label)
numbers = table.select_dtypes("number").astype("float32")
known = numbers[: len(train)]
scaled = (numbers - known.mean()) / known.std(ddof=0).replace(0, 1)
if len(words := table.columns.difference(numbers.columns)):
    scaled = scaled.join(pd.get_dummies(table[words]))
rows = scaled.to_numpy("float32")
model = KNeighborsClassifier(5, algorithm="brute", n_jobs=-1).fit(rows[: len(train)], train[label])
predicted = pd.Series(model.predict(rows[len(train) :]), name="prediction")
predicted.to_csv(out)
print((predicted == test[label]).mean())
