"""What genai_config.json and config.json say about a graph, and the rules of ONNX Runtime's loader."""

import json
import shutil

import numpy as np
import onnx
import pytest

import support
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.onnx.config import SlidingWindow, read_onnx_config
from infc.compiler.frontend.registry import open_model
from infc.errors import InfcError
from onnx_support import Decoder, runtime_logits, traced_logits

[TOKENS] = support.sequences(30)
GENAI, CONFIG = "genai_config.json", "config.json"


def window_sizes(module):
    return [op["window"] for op in module.functions[0].ops if op.kind == "attention"]


def genai(model=None, **decoder):
    return {GENAI: {"model": {"context_length": 160, "decoder": decoder} | (model or {})}}


def windowed(kind="mistral", **keys):
    window = {"window_size": 9, "slide_key_value_cache": False, "slide_inputs": False} | keys
    return genai({"type": kind}, sliding_window=window)


def saved(folder, files):
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def read(folder, decoder, files, **reading):
    return support.read_source(decoder.save(saved(folder, files) / "model.onnx"), **reading)


def assert_answers_as(decoder, folder, source):
    expected = runtime_logits(decoder.save(folder / "reference/model.onnx"), TOKENS)
    np.testing.assert_allclose(traced_logits(folder, source, TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    "files", [windowed(layers=[]), {CONFIG: {"model_type": "phi3", "sliding_window": 9}}]
)
def test_a_window_that_the_graph_lacks_is_applied(tmp_path, files):
    source = read(tmp_path, Decoder(), files)
    assert source.max_context == 160
    assert_answers_as(Decoder(local_window_size=9), tmp_path, source)


QWEN2 = {"model_type": "qwen2", "sliding_window": 9, "num_hidden_layers": 3, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("files", "window"),
    [
        (windowed(), SlidingWindow(9)),
        (windowed("gemma2", layers=[0, 2]), SlidingWindow(9, (0, 2))),
        (windowed("qwen2", layers=[]), SlidingWindow(9, ())),
        (windowed(slide_inputs=True), None),
        ({CONFIG: QWEN2 | {"use_sliding_window": False}}, None),
        ({CONFIG: QWEN2 | {"use_sliding_window": True}}, SlidingWindow(9, (1, 2))),
        ({CONFIG: QWEN2 | {"model_type": "novel"}}, SlidingWindow(9, ())),
        ({CONFIG: QWEN2 | {"model_type": "novel", "use_sliding_window": False}}, None),
        ({CONFIG: QWEN2 | {"model_type": "gemma2"}}, SlidingWindow(9, (0, 2))),
        ({CONFIG: {"model_type": "llama", "sliding_window": 9}}, None),
        ({CONFIG: {"model_type": "mistral", "sliding_window": None}}, None),
        ({CONFIG: {"model_type": "mistral3", "text_config": {"sliding_window": 9}}}, SlidingWindow(9)),
    ],
)
def test_each_file_states_its_window_as_its_own_loader_reads_it(tmp_path, files, window):
    assert read_onnx_config(saved(tmp_path, files)).window() == window


def test_a_graphs_own_window_is_kept_and_one_of_unknown_layers_cuts_the_context(tmp_path):
    assert window_sizes(read(tmp_path, Decoder(local_window_size=12), windowed()).module) == [12]
    source = read(tmp_path, Decoder(), windowed(layers=[3]))
    assert (source.max_context, window_sizes(source.module)) == (9, [0])
    with pytest.raises(InfcError, match=r"window of 9 tokens that its graph lacks.*--max-context 9 or less"):
        read(tmp_path, Decoder(), windowed(layers=[3]), max_context=10)


def test_a_graph_that_trims_its_cache_needs_a_window(tmp_path):
    def trim(net, x):
        net.present["key"] = net.Slice(net.present["key"], [-8], [2**40], [2])
        return x

    with pytest.raises(InfcError, match="drops old keys from the cache"):
        read(tmp_path, Decoder(after=trim), {})
    assert window_sizes(read(tmp_path, Decoder(after=trim), windowed()).module) == [9]


def test_inputs_and_logits_go_by_the_names_in_genai_config(tmp_path):
    decoder, names = Decoder(), {"input_ids": "tokens", "attention_mask": "seen", "logits": "scores"}
    graph = decoder.proto.graph
    for value in *graph.input, *graph.output:
        value.name = names.get(value.name, value.name)
    for side in (side for node in graph.node for side in (node.input, node.output)):
        side[:] = [names.get(name, name) for name in side]
    graph.output.reverse()
    source = read(tmp_path, decoder, genai(inputs=names, outputs=names))
    assert_answers_as(Decoder(), tmp_path, source)


def test_an_input_with_a_default_is_fed_if_it_is_the_tokens_and_is_a_weight_otherwise(tmp_path):
    decoder = Decoder()
    graph = decoder.proto.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 1), np.int64), "attention_mask"))
    last = graph.initializer[-2]
    graph.input.append(onnx.helper.make_tensor_value_info(last.name, last.data_type, last.dims))
    assert_answers_as(Decoder(), tmp_path, read(tmp_path, decoder, {}))


def test_attentions_own_window_is_one_longer_than_its_left_size(tmp_path):
    decoder = Decoder("standard", mask=None, is_causal=1, left_window_size=8)
    assert_answers_as(Decoder(local_window_size=9), tmp_path, read(tmp_path, decoder, {}))


def rows(net, x, **attributes):
    return net.Unsqueeze(net.Gemm(net.Squeeze(x, [0]), net.weight(64, 64), **attributes), [0])


@pytest.mark.parametrize(
    "settings",
    [
        {"novel": 0},
        {"after": lambda net, x: rows(net, x, novel=1)},
        {"after": lambda net, x: net.Mul(x, net.CumSum(net.weight(64), 0, novel=1))},
    ],
)
def test_an_unknown_attribute_is_refused_by_name_whatever_its_value(tmp_path, settings):
    with pytest.raises(InfcError, match=r"Unsupported op.*novel"):
        read(tmp_path, Decoder(**settings), {})


def test_an_opset_that_onnx_does_not_know_is_refused(tmp_path):
    decoder = Decoder()
    decoder.proto.opset_import[0].version = 999
    with pytest.raises(InfcError, match="has opset 999"):
        read(tmp_path, decoder, {})


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        (genai({"tokenizer_dir": "../shared"}), "model.tokenizer_dir"),
        (genai(shared_initializers=[{"name": "tensor6", "data_file": "other.data"}]), "shared_initializers"),
        ({CONFIG: {"vocab_size": 32_000}}, "300 tokens.*vocab_size of 32,000"),
    ],
)
def test_a_setting_that_means_other_files_is_refused_by_name(tmp_path, files, phrase):
    with pytest.raises(InfcError, match=phrase):
        read(tmp_path, Decoder(), files)


def test_an_answer_ends_at_the_tokens_of_both_files(tmp_path):
    files = genai({"eos_token_id": [5, 7]}) | {CONFIG: {"eos_token_id": 6}}
    assert read(tmp_path, Decoder(), files).text.stop_tokens == (5, 6, 7)


@pytest.mark.parametrize(
    ("search", "sampling"),
    [
        (
            {"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": None},
            {"temperature": 0.5, "top_k": 20},
        ),
        ({"do_sample": False, "temperature": 1.0, "top_k": 1, "num_beams": 1}, {"temperature": 0}),
        ({"repetition_penalty": 1.5, "max_length": 160}, {"temperature": 0, "repetition_penalty": 1.5}),
    ],
)
def test_genais_search_settings_become_the_defaults(tmp_path, search, sampling):
    assert read(tmp_path, Decoder(), {GENAI: {"search": search}}).text.sampling == sampling


def test_a_search_setting_that_infc_lacks_is_refused_until_it_is_overridden(tmp_path):
    files = {GENAI: {"search": {"num_beams": 4}}}
    with pytest.raises(InfcError, match=r"genai_config\.json sets num_beams = 4"):
        read(tmp_path, Decoder(), files)
    text = read(tmp_path, Decoder(), files, generation={"num_beams": None, "temperature": 0.5}).text
    assert text.sampling == {"temperature": 0.5}


def chosen(folder):
    found = open_model(str(folder), True, BuildCache())
    return (found.folder.path / found.main).relative_to(folder).as_posix()


def test_a_folder_gives_the_decoder_that_genai_config_names(tmp_path):
    export = Decoder().save(tmp_path / "cpu/int4/int4.onnx").parent
    (export / "._int4.onnx").write_bytes(b"\0\5\x16\7")
    assert chosen(export) == "int4.onnx"
    shutil.copy(export / "int4.onnx", export / "model.onnx")
    saved(export, genai(filename="int4.onnx"))
    assert (chosen(export), chosen(tmp_path)) == ("int4.onnx", "cpu/int4/int4.onnx")
    shutil.copytree(export, tmp_path / "gpu")
    with pytest.raises(InfcError, match=r"several ONNX files: gpu/int4\.onnx, cpu/int4/int4\.onnx"):
        chosen(tmp_path)
    with pytest.raises(InfcError, match=r"names the decoder 'gone\.onnx'"):
        chosen(saved(export, genai(filename="gone.onnx")))
    with pytest.raises(InfcError, match="a pipeline of several graphs"):
        chosen(saved(export, genai(pipeline=[{"embedding": {}}])))
