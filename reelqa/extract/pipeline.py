"""The stages that take a dataset from clips and annotations to a store ready for training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reelqa.datasets import DatasetOptions
from reelqa.extract.clip_extraction import extract
from reelqa.extract.extractor_config import list_outputs
from reelqa.extract.extractor_spec import ExtractorSpec
from reelqa.extract.options import ExtractOptions, TextOptions
from reelqa.extract.recipes import RECIPES
from reelqa.extract.run import RunOptions, require_features_produced
from reelqa.extract.text import read_corpus, resolve_text_specs, store_corpus
from reelqa.util.component_options import split_pair
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location, parse_location


class Pipeline:
    """Each stage prints its summary. `failed` says whether any clip or text was left out."""

    def __init__(
        self,
        datasets: Sequence[str | DatasetOptions],
        annotations: Path,
        store: Location,
        options: ExtractOptions,
        text: TextOptions,
    ) -> None:
        """A dataset that is given by its name is read from `annotations`."""
        self.datasets = [
            DatasetOptions(dataset=data, annotations=annotations, encoding=options.encoding)
            if isinstance(data, str)
            else data
            for data in datasets
        ]
        self.store = parse_location(store).absolute()
        self.options = options
        self.text = text
        self.failed = False

    def check_text(self) -> None:
        """Report invalid annotations and missing weights before any extraction starts."""
        read_corpus(self.datasets, None, self.text)
        specs: list[ExtractorSpec] = []
        errors = []
        try:
            specs += self._get_clip_options().resolve()
        except ReelqaError as error:
            errors.append(str(error))
        try:
            specs += self._resolve_text_specs(planned_specs=specs)
        except ReelqaError as error:
            errors.append(str(error))
        if errors:
            raise ReelqaError("\n".join(errors))
        require_features_produced(self.options.replace_feature, specs)

    def extract_clips(self, clips: Location) -> None:
        summary = extract(clips, self.store, self._get_clip_options())
        print(summary, flush=True)
        self.failed |= not summary.is_complete

    def embed_text(self) -> None:
        if self.options.dry_run:
            return
        run_options = RunOptions(
            cluster=self.options,
            replace_feature=self.options.replace_feature,
            drop_missing=self.options.drop_missing,
        )
        corpus = read_corpus(self.datasets, self.store, self.text)
        summaries = store_corpus(corpus, self._resolve_text_specs(), self.store, run_options)
        for name, summary in summaries.items():
            print(f"{name}: {summary}", flush=True)
            self.failed |= not summary.is_complete

    def _get_text_outputs(self) -> list[str]:
        return list_outputs(self.text.steps(RECIPES[self.options.recipe].text))

    def _get_text_renames(self) -> dict[str, str]:
        """Each --rename pair that applies to a text feature, with its new name."""
        outputs = self._get_text_outputs()
        split_pairs = {pair: split_pair(pair, "--rename") for pair in self.options.rename}
        return {pair: name for pair, (output, name) in split_pairs.items() if output in outputs}

    def _resolve_text_specs(
        self, planned_specs: Sequence[ExtractorSpec] = ()
    ) -> list[ExtractorSpec]:
        """Until the frames are stored, `planned_specs` supply the image-text model of `joint`."""
        text = self.text
        for spec in planned_specs:
            if spec.weights and spec.options.get("joint_space") and not text.joint_weights:
                text = replace(text, joint_weights=spec.weights.path)
        recipe_configs = RECIPES[self.options.recipe].text
        return resolve_text_specs(text, self.store, recipe_configs, list(self._get_text_renames()))

    def _get_clip_options(self) -> ExtractOptions:
        """The options without the text features in --rename and --replace-feature."""
        text_renames = self._get_text_renames()
        text_names = {*self._get_text_outputs(), *text_renames.values()}
        return replace(
            self.options,
            rename=tuple(pair for pair in self.options.rename if pair not in text_renames),
            replace_feature=tuple(n for n in self.options.replace_feature if n not in text_names),
        )
