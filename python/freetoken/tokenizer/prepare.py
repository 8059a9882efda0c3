"""From a request to its choices: what the scheduler is sent, and the reply that will read its tokens."""

from freetoken.message import Chat, GenerateMsg, TokenizeMsg
from freetoken.tokenizer.detokenize import Reply
from freetoken.tokenizer.echo import Echo
from freetoken.tokenizer.encode import Encoder
from freetoken.tokenizer.prediction import Overlap
from freetoken.tokenizer.vocabulary import Vocabulary


def prepare(msg: TokenizeMsg, encoder: Encoder, vocabulary: Vocabulary) -> list[tuple[GenerateMsg, Reply]]:
    params, choices = msg.params, []
    for index, (request, outline) in enumerate(encoder(msg)):
        prompt, ids = msg.prompts[index // msg.n], request.prompt_ids
        given = prompt if isinstance(prompt, str) else None
        if index % msg.n == 0:
            echo = Echo(vocabulary, ids, given, params.prompt_logprobs) if msg.echo else None
        overlap = Overlap(request.prediction_ids, request.prediction_length) if request.prediction_ids else None
        continues = not isinstance(prompt, Chat) or prompt.ending == "prefill"
        reply = Reply(vocabulary, ids, continues, msg.stop, params.min_tokens, echo, overlap, outline, msg.traced)
        choices.append((request, reply))
    return choices
