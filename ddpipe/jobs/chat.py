"""`ddpipe sample --chat`: asks a model one question, through its chat template."""

from datetime import datetime

from ddpipe.data.chat_template import TemplateRejection
from ddpipe.data.chat_tokenizer import ChatTokenizer
from ddpipe.data.progress import silent
from ddpipe.data.readers.records import Conversation
from ddpipe.data.tokenizer import tokenizer_files
from ddpipe.errors import UserError
from ddpipe.ranks.launch import Job, on_ranks
from ddpipe.recipe import Site
from ddpipe.runs.models import model_folder
from ddpipe.runs.tokenizers import chat_template_of


def ask(
    model: str, site: Site, prompt: str, system: str | None, tokens: int, temperature: float, seed: int
) -> tuple[str, bool]:
    """Returns the answer, and whether the model ended it within `tokens`."""
    folder = model_folder(model, site)
    tokenizer = ChatTokenizer(tokenizer_files(folder).json, chat_template_of(folder, site), datetime.now())
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    try:
        ids = tokenizer.prompt(Conversation(messages)).tolist()
    except TemplateRejection as error:
        raise UserError(f"{model}'s chat template rejects these messages: {error}") from None
    arguments = folder, ids, tokenizer.stops, tokens, temperature, seed
    text, stopped = on_ranks(Job("ddpipe.eval.loading:reply", arguments, ("ddpipe", "sample"), alone=True), 1, silent)
    return text, stopped
