"""Load the golden files, whose weights are named after the papers' symbols."""

import re
from pathlib import Path

import numpy as np
import torch

GOLDEN = Path(__file__).parent / "golden"

_OPERATOR = [
    (r"h(\d)", lambda m: f"pool.sketches.{int(m[1]) - 1}.buckets"),
    (r"s(\d)", lambda m: f"pool.sketches.{int(m[1]) - 1}.signs"),
    (r"([uv])(\d)\.(.*)", lambda m: f"{m[1]}.{int(m[2]) - 1}.{m[3]}"),
    (r"T", "core"),
    (r"b", "core_bias"),
    (r"lin1\.(.*)", r"first.\1"),
    (r"lin2\.(.*)", r"second.\1"),
]
_STREAMS = {"S": "subtitles", "V": "concepts", "I": "frames", "a": "frames", "m": "motion"}
_MATCHING = [
    (r"embedding", "embedding.weight"),
    (r"proj_I\.(.*)", r"project.frames.1.\1"),
    (r"(lstm|score)_(\w)\.(.*)", lambda m: f"scorers.{_STREAMS[m[2]]}.{m[1]}.{m[3]}"),
    (r"(lstm|score)\.(.*)", r"scorer.\1.\2"),
]
_ATTENTION = {"W": "key.weight", "U": "query.weight", "b": "query.bias", "v": "score.weight"}
_MODALITY = {"c": "content", "alpha": "address", "h": "hidden", "a": "appearance", "m": "motion"}
_PREFIXES = {
    "vmem.r": "video_memory.read",
    "vmem.eps": "video_memory.mix",
    "vmem.h": "video_memory.hidden",
    "qmem.r": "question_memory.read",
    "qmem.r_gate": "question_memory.read_gate",
    "qmem.c": "question_memory.content",
    "qmem.alpha": "question_memory.address",
    "qmem.gamma": "question_memory.write_gate",
    "qmem.W1": "question_memory.by_word.weight",
    "qmem.W2": "question_memory.by_read.weight",
    "qmem.W3": "question_memory.by_state.weight",
    "qmem.b": "question_memory.by_word.bias",
    "fusion.u0": "reasoner.start",
    "fusion.u": "reasoner.next",
    "fusion.dv": "reasoner.carry.0",
    "fusion.dq": "reasoner.carry.1",
    "fusion.Vv": "reasoner.compare.0.weight",
    "fusion.Vq": "reasoner.compare.1.weight",
    "fusion.bv": "reasoner.compare.0.bias",
    "fusion.bq": "reasoner.compare.1.bias",
    "fusion.Wb": "reasoner.compare_state.weight",
    "fusion.wb": "reasoner.weigh.weight",
    "fusion.Wh": "reasoner.carry_state.weight",
    "fusion.b": "reasoner.carry_state.bias",
    "head.pa": "heads.0",
    "head.pm": "heads.1",
    "head.s": "heads.2",
    "head.out": "out",
}
_HME = [
    (r"embedding", "embedding.weight"),
    (r"text\.(\w+)_l(\d)", r"text.\2.\1_l0"),
    (r"video_(\w)\.(\w+)_l(\d)", lambda m: f"video.{_STREAMS[m[1]]}.{m[3]}.{m[2]}_l0"),
    (r"fusion\.lstm\.(\w+)_l(\d)", r"reasoner.controller.\2.\1"),
    (r"att_(\w)\.(\w)", lambda m: f"pool.{_STREAMS[m[1]]}.{_ATTENTION[m[2]]}"),
    (r"fusion\.att_(\w)\.(\w)", lambda m: f"reasoner.attend.{'vq'.index(m[1])}.{_ATTENTION[m[2]]}"),
    (
        r"vmem\.(\w+)_(\w)(\..*)",
        lambda m: f"video_memory.{_MODALITY[m[2]]}.{_MODALITY[m[1]]}{m[3]}",
    ),
    (r"((?:vmem|qmem|fusion|head)\.\w+)(.*)", lambda m: _PREFIXES[m[1]] + m[2]),
]


def read(name, case=None):
    with np.load(GOLDEN / f"{name}.npz") as file:
        return {key.removeprefix(f"{case}/"): torch.from_numpy(file[key]) for key in file}


def list_cases(name):
    return sorted({key.split("/")[0] for key in read(name) if "/" in key}) or [None]


def _rename_keys(arrays, rules):
    def rename(key):
        rule = next((rule for rule in rules if re.fullmatch(rule[0], key)), None)
        return re.sub(f"^{rule[0]}$", rule[1], key) if rule else key

    return {rename(key): value for key, value in arrays.items()}


def _get_operator_arrays(arrays, prefix=""):
    unprefixed = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
    single_stage = {re.sub(r"^([uv])\.", r"\1.0.", key): value for key, value in unprefixed.items()}
    return single_stage | _rename_keys(unprefixed, _OPERATOR)


def _fill(module, arrays):
    state = module.double().state_dict()
    module.load_state_dict({k: arrays[k].reshape(v.shape).to(v.dtype) for k, v in state.items()})
    return module


def fill_operator(operator, arrays):
    return _fill(operator, _get_operator_arrays(arrays))


def fill_model(model, arrays):
    is_hme = model.config.model == "hme"
    prefix = "reasoner.operator." if is_hme else "operator."
    operator = {prefix + key: value for key, value in _get_operator_arrays(arrays, "beta.").items()}
    return _fill(model, _rename_keys(arrays, _HME if is_hme else _MATCHING) | operator)
