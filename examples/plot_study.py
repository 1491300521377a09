"""Take a study into pandas, and plot accuracy against tokens for each condition.

Run `r2t demo` first, or give a study's folder: python plot_study.py FOLDER
"""

import sys

import matplotlib.pyplot as plt

import r2t_lmeval

samples = r2t_lmeval.load(*sys.argv[1:] or ["r2t-demo"])

# A problem's samples are not independent, so average them first.
problems = samples.groupby(["mode", "condition", "task", "problem"])[["score", "tokens"]].mean()
conditions = problems.groupby(["mode", "condition", "task"]).mean().groupby(["mode", "condition"]).mean()
print(conditions.round(3).to_string())

figure, axes = plt.subplots(layout="constrained")
for (mode, condition), row in conditions.iterrows():
    marker = "o" if mode == "base" else "^"
    axes.scatter(row["tokens"], 100 * row["score"], marker=marker, label=f"{mode}, {condition}")
axes.set(xlabel="Tokens per sample", ylabel="Accuracy, %")
figure.legend(loc="outside right")
figure.savefig("accuracy-by-tokens.png")
