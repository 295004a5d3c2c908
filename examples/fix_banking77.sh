#!/usr/bin/env bash
# Find, fix and verify the errors of an intent classifier on Banking77. docs/fixing.md explains each step.
#
#     bash fix_banking77.sh [FOLDER]
#
# FOLDER has the data set's train.csv and test.csv, which are otherwise downloaded. All files go to the working
# directory. A second run keeps the first model and does the rest again.
set -euo pipefail

python "$(dirname "$0")/fix_banking77_split.py" "$@"
if [ ! -d before ]; then
    knn-explain train train.csv --model sentence-transformers/all-MiniLM-L6-v2 --epochs 4 --learning-rate 4e-4 \
        --out before
fi

knn-explain discover validation.csv --model before --gold-column label --out groups.html --to-label sheet.csv \
    --overwrite
knn-explain build sheet.csv --model before --out reasons --overwrite
knn-explain report validation.csv --datastore reasons --gold-column label --out report.html --overwrite
knn-explain select pool.csv --discovery groups.html --exclude validation.csv --exclude test.csv --rows 200 \
    --out selected.csv --overwrite

python -c "import pandas as pd; pd.concat(map(pd.read_csv, ['train.csv', 'selected.csv'])).to_csv('more.csv', index=False)"
knn-explain train more.csv --model sentence-transformers/all-MiniLM-L6-v2 --epochs 4 --learning-rate 4e-4 \
    --out after --overwrite

knn-explain compare before after --data test.csv --gold-column label --datastore reasons --fail-if-worse \
    --out comparison.html --overwrite
