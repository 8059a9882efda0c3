from transformers import LlamaTokenizer

from freetoken.grammar.matcher import GrammarTokenizer, new_matcher


def test_forced_text_gains_no_space_and_no_special_token_under_a_sentencepiece_vocabulary(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    tokenizer = LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[("▁", "a")])
    tokenizer.save_pretrained(tmp_path)
    # The model pads its vocabulary by ten ids, and has two EOS tokens.
    vocabulary = GrammarTokenizer((tmp_path / "tokenizer.json").read_text, len(pieces) + 10, [2, 1]).load()

    matcher = new_matcher(vocabulary, 'start: "a a</s>世a"')
    forced = matcher.compute_ff_tokens()
    assert vocabulary.decode_str(forced) == tokenizer.decode(forced, skip_special_tokens=True) == "a a</s>世a"
    assert matcher.consume_tokens(forced)
    assert [token for token, allowed in enumerate(matcher.compute_logit_bias()) if allowed] == [1, 2]
