"""An additive logistic model of the South African heart disease data (ESL 5.2.2, Figure 5.4).

The book gives each curve four degrees of freedom. Here REML chooses them. The folder must hold
SAheart.data, from the book's website. This needs pandas, and the formula and plot extras.

    python examples/heart_disease.py FOLDER
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import esljax as esl

FORMULA = "chd ~ s(sbp) + s(tobacco) + s(ldl) + famhist + s(obesity) + s(age)"


def main(folder, file=Path("out/heart_disease.png")):
    data = pd.read_csv(Path(folder, "SAheart.data"))
    model = esl.gam(FORMULA, data, family="binomial")
    print(esl.summary(model, data))
    figure = esl.plot.partial_effects(model, data)[0].figure
    figure.supylabel("log odds of coronary heart disease")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)
    plt.close(figure)
    print(f"Saved {file}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    try:
        main(parser.parse_args().folder)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
