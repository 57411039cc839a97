"""A predictor that needs no training: it answers from the mean brightness of the frames.

    reelqa zero-shot examples/brightness_predictor.py:Brightness --dataset custom \\
        --annotations questions --clips clips --out run
"""

from collections.abc import Sequence

import numpy as np

from reelqa.datasets import Question
from reelqa.inference import FeatureSource, Prediction, ZeroShotPredictor

BRIGHTNESS_BY_WORD = {"dark": 0.0, "night": 0.0, "bright": 1.0, "day": 1.0}


class Brightness(ZeroShotPredictor):
    def predict(self, questions: Sequence[Question], source: FeatureSource) -> list[Prediction]:
        predictions = []
        for question in questions:
            frames = source.read_frames(question).frames  # (height, width, 3) arrays of uint8
            brightness = np.mean([frame.mean() for frame in frames]) / 255
            targets = [BRIGHTNESS_BY_WORD.get(choice, 0.5) for choice in question.choices]
            logits = [-10 * abs(brightness - target) for target in targets]
            predictions.append(Prediction.from_scores(logits, question))
        return predictions
